"""The package's imports, typing-only and late ones included, run one way."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import aiopool

pytestmark = pytest.mark.quick

ROOT = Path(aiopool.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("aiopool/**/*.py")
}


def imports(module):
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if (target := f"{base}.{alias.name}") in MODULES or (target := base) in MODULES:
                    yield target


def top(module):
    return module.partition(".")[2].partition(".")[0]


def test_no_module_is_in_a_cycle():
    graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES}).prepare()


def test_no_package_is_in_a_cycle():
    graph = {top(module): set() for module in MODULES}
    for module in MODULES:
        graph[top(module)] |= set(map(top, imports(module))) - {top(module)}
    graphlib.TopologicalSorter(graph).prepare()


def test_the_core_knows_no_backend_and_no_pickle():
    used = {top(target) for module in MODULES if top(module) == "_core" for target in imports(module)}
    assert used == {"_core", "_errors", "_imports", "_locks", "_loops", "_platform"}
