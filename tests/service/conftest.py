import pytest


@pytest.fixture
def client_of():
    """``async with client_of(app)`` gives a client that calls the app on this loop, with no lifespan."""
    httpx = pytest.importorskip("httpx")
    return lambda app: httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
