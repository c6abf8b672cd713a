import pytest

from .rig import Journal, OtherLoop


@pytest.fixture
def make_loop():
    loops = []

    def make():
        loops.append(OtherLoop())
        return loops[-1]

    yield make
    for loop in loops:
        loop.close()


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
async def four(make_pool, backend):
    """Four workers, of each backend in turn."""
    return await make_pool(backend, 4)
