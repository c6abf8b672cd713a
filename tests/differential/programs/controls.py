"""Programs that the harness must report. Most rest on the contract's exceptions, which every process pool has."""

import logging
import warnings

from tests.differential.runner import main
from tests.differential.table import Items, program

MODE = "as imported"


def in_another_mode(fn, **expectations):
    global MODE
    MODE = "changed"
    yield Items(fn, [0], **expectations)
    MODE = "as imported"


def read_mode(_):
    return MODE


def raise_mode(_):
    error = ValueError("the same text")
    error.mode = MODE
    raise error


def warn_of_mode(_):
    warnings.warn(MODE, stacklevel=1)


def log_mode(_):
    logging.getLogger("shop").warning(MODE)


@program
def changes_a_copy():
    seen = set()
    return Items(lambda item: seen.add(item), written=lambda: seen)


@program
def reads_a_changed_global():
    yield from in_another_mode(read_mode)


@program
def raises_by_a_changed_global():
    yield from in_another_mode(raise_mode, raises=True)


@program
def warns_by_a_changed_global():
    yield from in_another_mode(warn_of_mode)


@program
def logs_by_a_changed_global():
    yield from in_another_mode(log_mode)


@program
def is_not_refused():
    return Items(lambda item: item, refused="never said")


@program
def has_a_slip():
    return Items(lambda item: item.misspelt, [0])


if __name__ == "__main__":
    main()
