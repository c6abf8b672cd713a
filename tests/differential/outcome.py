"""Watches one run of a program, and says how two runs differ."""

import asyncio
import contextlib
import itertools
import logging
import os
import traceback
import warnings
from dataclasses import dataclass

from ..support import PATIENCE
from .describe import describe

_GIL_ADVICE = "holds the GIL on a worker thread"  # Whether a job earns it depends on how fast the machine is.


@dataclass
class Outcome:
    aspects: dict  # The text of each thing that is compared.
    errors: list  # The text of each error, raised or returned.


async def observe(program, call, *args):
    """Build the program's work afresh and await ``call(work, *args)``."""
    with warnings.catch_warnings(record=True) as caught, _log_records() as records:
        warnings.simplefilter("always")
        with program.build() as work:
            try:
                async with asyncio.timeout(PATIENCE):
                    ending, result = "returned", await call(work, *args)
            except Exception as error:
                ending, result = "raised", error
            written = describe(work.written())
    aspects = {
        "result": f"{ending} {describe(result)}",
        "writes": written,
        "warnings": _in_any_order(map(_describe_warning, caught)),
        "log records": _in_any_order(map(_describe_record, records)),
    }
    errors = [each for each in (result if isinstance(result, list) else [result]) if isinstance(each, Exception)]
    return Outcome(aspects, ["".join(traceback.format_exception_only(error)) for error in errors])


def differences(serial, pooled):
    for aspect, want in serial.aspects.items():
        if (got := pooled.aspects[aspect]) != want:
            first = next(index for index, (a, b) in enumerate(itertools.zip_longest(want, got)) if a != b)
            start = max(0, first - 150)
            want, got = ("..." * bool(start) + text[start : start + 600] for text in (want, got))
            yield f"different {aspect}\n  serial: {want}\n  pooled: {got}"


def missing_refusal(words, pooled):
    if not any(words in error for error in pooled.errors):
        yield f"no error that says {words!r}\n  pooled: {pooled.aspects['result'][:600]}"


def _in_any_order(texts):
    return "; ".join(sorted(text for text in texts if _GIL_ADVICE not in text))


def _describe_warning(warning):
    return f"{describe(warning.message)} at {os.path.basename(warning.filename)}:{warning.lineno}"


def _describe_record(record):
    text = logging.Formatter("%(name)s %(levelname)s %(funcName)s:%(lineno)d %(message)s").format(record)
    lines = text.splitlines()  # Any traceback comes between the message and the error.
    return f"{lines[0]} {lines[1:][-1:]} order={getattr(record, 'order', None)}"


@contextlib.contextmanager
def _log_records():
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.root.addHandler(handler)
    try:
        yield records
    finally:
        logging.root.removeHandler(handler)
