"""Runs one file's programs on one pool, and prints their differences from the serial outcome as JSON."""

import importlib
import json
import sys
from pathlib import Path

import aiopool

from .calls import calls_that_fit, expected_refusal
from .outcome import differences, missing_refusal, observe
from .table import Program


def main():
    """Call this from a file of programs that is running as a script."""
    script = sys.modules["__main__"]
    module = importlib.import_module(f"{__package__}.programs.{Path(script.__file__).stem}")
    json.dump(aiopool.run(_run_all({"script": script, "module": module})), sys.stdout, indent=2)


async def _run_all(origins):
    report = {}
    async with aiopool.Pool(threads=2, processes=2) as pool:
        for origin, module in origins.items():
            programs = {name: value for name, value in vars(module).items() if isinstance(value, Program)}
            for name, program in programs.items():
                faults = report.setdefault(name, [])
                async for call, backend, fault in _faults(program, pool):
                    faults.append(f"{name} as a {origin}, through {call}, on the {backend} backend: {fault}")
    return report


async def _faults(program, pool):
    with program.build() as work:
        calls = calls_that_fit(work)
    expected = {}
    for call, (serial, pooled) in calls.items():
        if serial not in expected:
            expected[serial] = await observe(program, serial)
        if bool(expected[serial].errors) != work.raises:  # Or a slip in a program would be the same everywhere.
            yield call, "serial", f"raises={work.raises}, but it {expected[serial].aspects['result'][:600]}"
        for backend in "thread", "process":
            outcome = await observe(program, pooled, pool, backend)
            if backend == "process" and (words := expected_refusal(work, call)):
                faults = missing_refusal(words, outcome)
            else:
                faults = differences(expected[serial], outcome)
            for fault in faults:
                yield call, backend, fault
