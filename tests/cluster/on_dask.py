"""A pool on the executor of a Dask client."""

import pytest

from .contract import *  # noqa: F403

pytestmark = pytest.mark.leaves_resources


@pytest.fixture(scope="module")
def executor(isolated):
    from distributed import Client

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        executor = client.get_executor()
        executor.max_workers = sum(client.nthreads().values())
        yield executor
