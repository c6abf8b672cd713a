"""Runs each ``on_*.py`` beside this file as a pytest session of its own, in a network namespace."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from examples.benchmarks import cluster_isolation

from ..support import run_script

HERE = Path(__file__).parent


def run_isolated(*arguments):
    if (obstacle := cluster_isolation.obstacle()) is not None:
        pytest.skip(obstacle)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 360}
    done = cluster_isolation.run([sys.executable, *arguments], cwd=HERE.parents[1], **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("file", "package"), [("on_ray", "ray"), ("on_local_ray", "ray"), ("on_dask", "distributed")])
def test_in_a_namespace(file, package):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}, from the test-cluster extra")
    report = run_isolated("-m", "pytest", HERE / f"{file}.py", "-p", "no:cacheprovider", "-W", "default")
    assert "skipped" not in report.splitlines()[-1], report


def test_the_namespace_has_only_loopback_and_no_usage_reporting():
    source = "import os, socket; print(socket.if_nameindex(), os.environ['RAY_USAGE_STATS_ENABLED'])"
    assert run_isolated("-c", source) == "[(1, 'lo')] 0\n"
    assert not cluster_isolation.inside()


def test_a_missing_ray_is_explained(tmp_path):
    source = """
        import sys
        sys.modules["ray"] = None
        try:
            import aiopool.ray
        except ImportError as error:
            print(error)
    """
    assert "`ray` extra" in run_script(tmp_path, source)
