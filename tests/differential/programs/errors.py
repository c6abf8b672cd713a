"""Exceptions that plain pickling breaks or thins out."""

import dataclasses
import json
import subprocess
import sys

import numpy as np

from tests.differential.runner import main
from tests.differential.table import Items, program


class HttpError(Exception):
    def __init__(self, status, url, *, retry):
        super().__init__(f"{status} from {url}")
        self.status, self.url, self.retry = status, url, retry


class Prefixed(ValueError):
    def __init__(self, field):
        super().__init__(f"bad field: {field}")


@dataclasses.dataclass
class Rejected(Exception):
    row: int
    reasons: list


class Slotted(Exception):
    __slots__ = ("detail",)

    def __init__(self, detail):
        self.detail = detail


class NoConfig(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "no configuration", path)


class Failures(ExceptionGroup):
    def __new__(cls, errors, exit_code):
        group = super().__new__(cls, f"exit code {exit_code}", errors)
        group.exit_code = exit_code
        return group


def failing(fail):
    """Three items, of which the second calls ``fail``."""
    return Items(lambda n: fail() if n == 1 else n, raises=True)


def raising(make):
    def fail():
        raise make()

    return failing(fail)


@program
def required_keywords():
    return raising(lambda: HttpError(503, "/orders", retry=True))


@program
def message_built_by_the_constructor():
    return raising(lambda: Prefixed("age"))


@program
def dataclass_error_with_a_large_array():
    return raising(lambda: Rejected(row=4, reasons=[np.arange(100_000)]))


@program
def error_with_slots():
    return raising(lambda: Slotted(detail={"row": 1}))


@program
def subclass_of_os_error():
    return raising(lambda: NoConfig("shop.toml"))


@program
def chain_of_causes_with_notes():
    def load():
        try:
            json.loads('{"a": }')
        except ValueError as cause:
            cause.add_note("Note: in the header")
            error = Prefixed("header")
            error.add_note("Note: in row 1")
            raise error from cause

    return failing(load)


@program
def exception_group():
    return raising(lambda: ExceptionGroup("two", [Prefixed("a"), ExceptionGroup("one", [HttpError(1, "/", retry=0)])]))


@program
def exception_group_with_its_own_constructor():
    return raising(lambda: Failures([ValueError("a")], 2))


@program
def errors_from_the_standard_library():
    def caught(fail):
        try:
            fail()
        except Exception as error:
            return [error]

    def time_out():
        raise subprocess.CalledProcessError(returncode=3, cmd=["make"], stderr=b"no rule")

    failures = [time_out, b"\xff".decode, lambda: compile("1 +", "formula", "eval"), lambda: np.zeros(1).sum(axis=3)]
    return Items(caught, failures)


@program
def missing_attribute():
    return failing(lambda: json.lods)


@program
def time_out_of_the_jobs_own():
    return raising(lambda: TimeoutError("the database is slow"))


@program
def exhausted_iterator():
    return failing(lambda: next(iter([])))


@program
def exit_from_a_job():
    return failing(lambda: sys.exit(3))


if __name__ == "__main__":
    main()
