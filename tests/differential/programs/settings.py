"""Programs that depend on the interpreter's settings, or that warn or log."""

import contextlib
import datetime
import decimal
import locale
import logging
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

from tests.differential.runner import main
from tests.differential.table import Items, program

log = logging.getLogger("shop.orders")


class Stale(UserWarning):
    def __init__(self, name, *, days):
        super().__init__(f"{name} is {days} days old")
        self.days = days


def depth(n):
    return n and 1 + depth(n - 1)


def old_name(n):
    warnings.warn("use the new name", DeprecationWarning, stacklevel=2)
    return n


@program
def decimal_rounding():
    with decimal.localcontext(prec=4, rounding=decimal.ROUND_UP):
        yield Items(lambda n: decimal.Decimal(n) / 3)


@program
def decimal_trap():
    with decimal.localcontext(traps=[decimal.Inexact]):
        yield Items(lambda n: decimal.Decimal(1) / n, [2, 3, 4], raises=True)


@program
def numpy_errors_raised():
    with np.errstate(divide="raise"):
        yield Items(lambda n: np.float64(1) / n, raises=True)


@program
def numpy_errors_warned_of_or_ignored():
    with np.errstate(invalid="ignore"):
        yield Items(lambda n: (np.log(np.zeros(2)), np.isnan(np.sqrt(np.float64(-n)))))


@program
def time_zone():
    with mock.patch.dict(os.environ, TZ="NPT-5:45"):
        time.tzset()
        yield Items(lambda n: (datetime.datetime.fromtimestamp(n * 10**8), time.strftime("%Z"), time.timezone))
    time.tzset()


@program
def locale_of_the_caller():
    before = locale.setlocale(locale.LC_ALL)
    locale.setlocale(locale.LC_ALL, "C")
    yield Items(lambda _: (locale.setlocale(locale.LC_CTYPE), locale.getencoding()))
    locale.setlocale(locale.LC_ALL, before)


@program
def recursion_and_digit_limits():
    frames, digits = sys.getrecursionlimit(), sys.get_int_max_str_digits()
    sys.setrecursionlimit(10_000)
    sys.set_int_max_str_digits(0)
    yield Items(lambda n: (depth(n), len(str(10**n))), [5000])
    sys.setrecursionlimit(frames)
    sys.set_int_max_str_digits(digits)


@program
def relative_paths_and_the_environment():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), mock.patch.dict(os.environ, SHOP="north"):
        yield Items(
            lambda n: Path(f"{n}.txt").write_text(os.environ["SHOP"]),
            written=lambda: {path.name: path.read_text() for path in sorted(Path(folder).iterdir())},
        )


@program
def file_open_for_writing():
    with tempfile.TemporaryFile("w") as report:
        yield Items(lambda n: report.write("row\n"), refused="writing")


@program
def warning_from_every_item():
    return Items(lambda n: old_name(n))


@program
def warning_shown_once_for_its_line():
    warnings.simplefilter("default")
    return Items(lambda n: old_name(n))


@program
def warning_with_its_own_constructor():
    return Items(lambda n: warnings.warn(Stale("prices", days=n), stacklevel=1))


@program
def warning_made_an_error():
    def check(n):
        try:
            warnings.warn(Stale("prices", days=n), stacklevel=1)
        except Stale as error:
            return error.days

    warnings.filterwarnings("error", message=".* [12] days", category=Stale)
    return Items(check)


@program
def warning_ignored_by_module():
    warnings.filterwarnings("ignore", module=__name__)
    return Items(lambda n: old_name(n))


@program
def warning_before_an_error():
    return Items(lambda n: 1 / old_name(n), [0], raises=True)


@program
def log_levels_and_extras():
    def ship(n):
        log.debug("not shown")
        log.info("shipped %d of %r", n, {"a": 1}, extra={"order": n})
        return log.isEnabledFor(logging.DEBUG)

    logging.getLogger("shop").setLevel(logging.INFO)
    yield Items(ship)
    logging.getLogger("shop").setLevel(logging.NOTSET)


@program
def filter_on_a_logger():
    def redact(record):
        record.msg = record.msg.replace("secret", "***")
        return record.args != (1,)

    log.addFilter(redact)
    yield Items(lambda n: log.warning("order %d has a secret", n))
    log.removeFilter(redact)


@program
def logged_exception():
    def divide(n):
        try:
            return 1 / n
        except ZeroDivisionError:
            log.exception("cannot divide by %s", n)

    return Items(divide)


if __name__ == "__main__":
    main()
