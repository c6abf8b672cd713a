"""Pick benchmarks by name, and run each in an interpreter of its own.

A run is a list of records, one for each benchmark: its ``name``, its group's ``title``, its ``environment``, the
``seconds`` that it took, and one of ``rows``, ``skipped`` and ``error``.
"""

import json
import os
import platform
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from fnmatch import fnmatchcase
from importlib.metadata import distributions
from pathlib import Path

from .harness import GROUPS, Skip, load_group

ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = {"aiopool", "anyio", "dask", "joblib", "loky", "numpy", "pebble", "ray", "uvloop"}


def matches(name, patterns):
    """Whether any pattern equals, or matches as a glob, a run of the dotted parts of ``name``."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def select(patterns, excluded):
    """Yield ``(name, title, reason to skip or None)`` for each benchmark that is asked for."""
    for group in GROUPS:
        try:
            title, names = load_group(group)
            reason = None
        except Skip as skip:
            title, names, reason = group, [group], str(skip)
        for name in names:
            if matches(name, patterns) and not matches(name, excluded):
                yield name, title, reason


def environment(loop, quick):
    build = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    versions = {found.name.lower(): found.version for found in distributions()}
    return {
        "python": f"CPython {platform.python_version()}{build}",
        "loop": loop,
        "quick": quick,
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs",
        "packages": {name: versions[name] for name in sorted(_PACKAGES & versions.keys())},
    }


def run(name, loop, quick, time_limit):
    """Run one benchmark, and return the part of its record that the run decides."""
    started = time.perf_counter()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as output:
        command = [sys.executable, "-m", f"{__package__}.child", name, loop, "quick" if quick else "full", output.name]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, start_new_session=True) as child:
            try:
                status = child.wait(time_limit)
                outcome = {"error": f"exit status {status}"} if status else json.load(output)
            except subprocess.TimeoutExpired:
                outcome = {"error": f"still running after {time_limit:g} s"}
            finally:
                try:
                    os.killpg(child.pid, signal.SIGKILL)  # Most peers' workers outlive an owner that failed.
                except ProcessLookupError:
                    pass
    return {"seconds": round(time.perf_counter() - started, 1), **outcome}


def merge(records):
    """Keep the last record of each benchmark on each Python and loop, in the order of ``GROUPS``."""
    latest = {(r["environment"]["python"], r["environment"]["loop"], r["name"]): r for r in records}
    return sorted(latest.values(), key=lambda record: GROUPS.index(record["name"].partition(".")[0]))
