import pytest

from examples.benchmarks import cluster_isolation


@pytest.fixture(scope="session")
def isolated():
    """Whatever starts Ray or Dask depends on this, so that naming an ``on_*.py`` file by hand starts neither."""
    if not cluster_isolation.inside():
        pytest.skip("runs only in the network namespace that test_isolated.py makes")
