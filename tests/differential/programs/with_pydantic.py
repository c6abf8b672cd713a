"""Programs that use pydantic."""

import enum
import typing

import pydantic

from tests.differential.runner import main
from tests.differential.table import Items, program

T = typing.TypeVar("T")


class Size(enum.StrEnum):
    SMALL = "small"
    LARGE = "large"


class Line(pydantic.BaseModel):
    name: str
    size: Size = Size.SMALL
    count: int = pydantic.Field(1, gt=0)

    @pydantic.field_validator("name")
    @classmethod
    def tidy(cls, name):
        return name.strip()


class Page(pydantic.BaseModel, typing.Generic[T]):
    entries: list[T]


LinePage = Page[Line]


@pydantic.validate_call
def repeat(line: Line, times: int = 2):
    return line.name * times


@program
def models_validated_in_the_job():
    rows = [{"name": " tea "}, {"name": "jam", "size": "large", "count": "2"}]
    return Items(Line.model_validate, rows, then=lambda line: (line, line.model_dump_json(exclude_unset=True)))


@program
def generic_model():
    return Items(lambda line: LinePage(entries=[line]), [Line(name="tea")], then=lambda page: (page, page.model_dump()))


@program
def validated_call():
    return Items(repeat, [{"name": "tea"}, Line(name="jam")])


@program
def validation_error():
    return Items(lambda count: Line(name="tea", count=count), [1, 0], raises=True)


if __name__ == "__main__":
    main()
