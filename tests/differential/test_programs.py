"""Each program in the table has its serial outcome on threads and in processes."""

import ast
import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
CHECKOUT = Path(__file__).parents[2]
CONTROLS = PROGRAMS / "controls.py"


def entries():
    """Read the names from the source, so that the tests' own process imports none of the libraries."""
    for path in sorted(set(PROGRAMS.glob("*.py")) - {CONTROLS}):
        library = path.stem.removeprefix("with_")
        missing = library != path.stem and importlib.util.find_spec(library) is None
        skip = pytest.mark.skipif(missing, reason=f"{library} is not installed")
        for node in ast.parse(path.read_text()).body:
            if "program" in map(ast.unparse, getattr(node, "decorator_list", ())):
                yield pytest.param(path, node.name, id=f"{path.stem}.{node.name}", marks=skip)


@functools.cache
def run(path):
    search_path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    command = [sys.executable, "-P", path]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=110, check=False)


def faults(path, name):
    done = run(path)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return json.loads(done.stdout)[name]


@pytest.mark.parametrize(("path", "name"), list(entries()))
def test_the_outcome_is_the_serial_one(path, name):
    if found := faults(path, name):
        pytest.fail("\n".join(found), pytrace=False)


@pytest.mark.parametrize(
    ("name", "origins", "complaint"),
    [
        ("changes_a_copy", ["script", "module"], "different writes"),
        ("reads_a_changed_global", ["module"], "different result"),
        ("raises_by_a_changed_global", ["module"], "different result"),
        ("warns_by_a_changed_global", ["module"], "different warnings"),
        ("logs_by_a_changed_global", ["module"], "different log records"),
        ("is_not_refused", ["script", "module"], "no error that says 'never said'"),
    ],
)
def test_a_program_that_differs_is_reported_for_every_call(name, origins, complaint):
    calls = ["schedule", "submit", "map, awaited", "map, iterated", "map, return_exceptions", "register", "as_executor"]
    calls += ["offload", "parallel_reduce", "parallel_for", "parallel_for_with_worker_id"]
    assert [fault.splitlines()[0] for fault in faults(CONTROLS, name)] == [
        f"{name} as a {origin}, through {call}, on the process backend: {complaint}"
        for origin in origins
        for call in calls
    ]


def test_a_program_that_is_broken_everywhere_is_reported():
    found = faults(CONTROLS, "has_a_slip")
    assert found
    assert all("raises=False, but it" in fault for fault in found)
