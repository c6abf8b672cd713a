"""Functions of every form: closures, decorators, caches, annotations and sentinels."""

import asyncio
import dataclasses
import functools
import inspect
import operator
import re
import typing
import xml.etree.ElementTree

from tests.differential.runner import main
from tests.differential.table import Items, program

MISSING = object()
WORD = re.compile(r"[a-z]+", re.IGNORECASE)


def doubled(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return 2 * fn(*args, **kwargs)

    wrapper.factor = 2
    return wrapper


class Traced:
    def __init__(self, fn):
        functools.update_wrapper(self, fn)

    def __call__(self, *args):
        return self.__name__, self.__wrapped__(*args)


@doubled
def add_offset(n, *, offset=10):
    """Adds."""
    return n + offset


@Traced
def square(n):
    return n * n


@functools.lru_cache(maxsize=64, typed=True)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def render(value):
    return "something"


@render.register
def _(value: int):
    return "a number"


@render.register
def _(value: list | tuple):
    return [render(each) for each in value]


class Point(typing.NamedTuple):
    x: int
    y: int = 0


def annotated(point: "Point", scale: typing.Annotated[float, "metres"] = 1.0, *rest: int | None) -> list[Point]:
    return [point]


def look_up(key, default=MISSING):
    return {0: "zero"}.get(key, default), default is MISSING


@program
def closures_that_share_a_cell():
    def count(n):
        total = 0

        def add(step):
            nonlocal total
            total += step
            return total

        add(n)
        return add, lambda: total

    return Items(count, then=lambda pair: (pair[0](5), pair[1]()))


@program
def closures_that_call_each_other():
    def even(n):
        return n == 0 or odd(n - 1)

    def odd(n):
        return n != 0 and even(n - 1)

    return Items(even, [7, 10])


@program
def lambdas_from_one_line():
    return Items(lambda fn: fn(10), [lambda n, power=power: n**power for power in range(4)])


@program
def decorated_function():
    return Items(lambda n: (add_offset(n), add_offset.__wrapped__(n), add_offset.factor, add_offset.__doc__))


@program
def function_under_a_class_decorator():
    return Items(square)


@program
def partials_and_operators():
    steps = functools.partial(add_offset, offset=1), operator.methodcaller("bit_length"), "{:03}".format, str.encode
    return Items(functools.partial(functools.reduce, lambda value, step: step(value), steps))


@program
def recursive_cache():
    return Items(lambda n: (fibonacci(n), fibonacci.cache_parameters()), [10, 60, 10.0])


@program
def cache_over_a_closure():
    rates = {"a": 2, "b": 3}
    return Items(functools.cache(lambda key: rates[key]), "aba")


@program
def single_dispatch():
    return Items(render, [1, "a", [1, (2.0,)]])


@program
def annotations_read_by_the_job():
    return Items(lambda _: (typing.get_type_hints(annotated, include_extras=True), str(inspect.signature(annotated))))


@program
def sentinel_as_a_default():
    return Items(look_up, then=lambda pair: (pair[0] is MISSING, pair[1]))


@program
def sentinels_as_arguments():
    def which(value):
        return [value is known for known in (MISSING, dataclasses.MISSING, inspect.Parameter.empty, NotImplemented)]

    return Items(which, [MISSING, dataclasses.MISSING, inspect.Parameter.empty, NotImplemented])


@program
def submodule_and_pattern_as_globals():
    return Items(lambda text: WORD.findall(xml.etree.ElementTree.fromstring(text).text), ["<a>Two words</a>"])


@program
def coroutine_function():
    async def gather_squares(n):
        async def one(each):
            return square(each)

        return await asyncio.gather(*map(one, range(n)))

    return Items(gather_squares)


if __name__ == "__main__":
    main()
