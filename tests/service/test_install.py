import asyncio
import contextlib
import os
import threading
import warnings

import pytest

import aiopool

from ..support import identity, run_script, until_cancelled

pytest.importorskip("fastapi")
pytest.importorskip("httpx")

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, WebSocket, WebSocketDisconnect
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from aiopool.fastapi import PoolDep, get_pool, install

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Using `httpx` with")
    from starlette.testclient import TestClient


class Order(BaseModel):
    price: int


def lifespan_of(app):
    return app.router.lifespan_context(app)


def app_that_raises(error, **options):
    app = FastAPI(**options)

    @app.get("/")
    async def fail():
        raise error

    return app


def test_the_apps_own_lifespan_runs_inside_the_pools_at_every_restart(backend):
    pool, seen = aiopool.Pool(1, 1, backend), []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"divide": await pool.register(divmod, 7)}
        seen.append(await pool.schedule(identity, "still open"))

    app = FastAPI(lifespan=lifespan)
    assert install(app, pool) is pool

    @app.get("/")
    async def divide(request: Request):
        return await request.state.divide(2)

    for _ in range(2):
        with TestClient(app) as client:
            assert client.get("/").json() == [3, 1]
        with pytest.raises(aiopool.PoolClosed):
            asyncio.run(pool.schedule(int))
    assert seen == ["still open"] * 2


async def test_the_lifespan_of_a_router_that_is_included_later_has_the_pool_too():
    app, pool, seen = FastAPI(), aiopool.Pool(1), []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield
        seen.append(await pool.schedule(identity, 7))

    install(app, pool)
    app.include_router(APIRouter(lifespan=lifespan))
    async with lifespan_of(app):
        pass
    assert seen == [7]


async def test_a_start_up_that_fails_closes_the_pool():
    @contextlib.asynccontextmanager
    async def lifespan(app):
        raise TimeoutError("the app's own")
        yield

    app = FastAPI(lifespan=lifespan)
    pool = install(app, aiopool.Pool(1))
    with pytest.raises(TimeoutError, match="own"):
        await lifespan_of(app).__aenter__()
    with pytest.raises(aiopool.PoolClosed):
        await pool.schedule(int)


async def test_shutdown_finishes_queued_jobs(backend, gate):
    app = FastAPI()
    pool = install(app, aiopool.Pool(1, 1, backend), shutdown_timeout=None)
    async with lifespan_of(app):
        jobs = [pool.submit(gate.hold, number) for number in range(3)]
        asyncio.get_running_loop().call_soon(gate.open)
    assert await asyncio.gather(*jobs) == [0, 1, 2]


async def test_shutdown_timeout_cancels_what_is_left(backend, gate, caplog):
    app = FastAPI()
    pool = install(app, aiopool.Pool(1, 1, backend), shutdown_timeout=0.01)
    async with lifespan_of(app):
        jobs = [pool.submit(until_cancelled, gate) for _ in range(2)]
        await gate.entered()
    assert [job.cancelled() for job in jobs] == [True, True]
    assert len(gate.pids) == 2
    assert "shutdown_timeout" in caplog.text


async def test_a_pool_of_two_apps_stays_open_for_the_one_that_runs_on():
    first, second, pool = FastAPI(), FastAPI(), aiopool.Pool(1)
    install(first, pool)
    install(second, pool, shutdown_timeout=0)
    async with lifespan_of(first):
        async with lifespan_of(second):
            pass
        assert await pool.schedule(identity, 7) == 7


def test_the_default_pool_outlives_the_app():
    app = FastAPI()
    assert install(app) is aiopool.default_pool()

    @app.get("/")
    @aiopool.offload()
    def where():
        return threading.current_thread().name

    with TestClient(app) as client:
        assert client.get("/").json().startswith("aiopool")
    assert TestClient(app).get("/").json().startswith("aiopool")
    asyncio.run(aiopool.default_pool().aclose())


@pytest.mark.parametrize(
    ("kind", "status", "retry_after"),
    [
        (aiopool.Overloaded, 503, "1"),
        (aiopool.PoolClosed, 503, "1"),
        (aiopool.JobTimeout, 504, None),
        (aiopool.WorkerDied, 500, None),
    ],
)
async def test_a_pool_error_is_a_response_that_gives_nothing_away(client_of, caplog, kind, status, retry_after):
    app = app_that_raises(kind("secret"), debug=True)
    install(app, aiopool.Pool())
    async with client_of(app) as client:
        reply = await client.get("/")
    assert (reply.status_code, reply.headers.get("Retry-After")) == (status, retry_after)
    assert reply.json().keys() == {"detail"}
    assert "secret" not in reply.text
    assert ("secret" in caplog.text) == (status != 503)


async def test_real_faults_reach_a_starlette_apps_clients(make_pool, client_of, gate):
    pool = await make_pool("process", 1, max_pending=0)
    calls = {
        "crash": lambda: pool.schedule(os._exit, 1),
        "slow": lambda: pool.schedule(until_cancelled, gate, timeout=0.01),
        "fine": lambda: pool.schedule(int),
    }

    async def call(request):
        return JSONResponse(await calls[request.path_params["name"]]())

    app = Starlette(routes=[Route("/{name}", call)])
    install(app, pool)
    async with client_of(app) as client:
        assert [(await client.get(f"/{name}")).status_code for name in ("crash", "fine", "slow")] == [500, 200, 504]
        await pool.aclose()
        assert (await client.get("/fine")).status_code == 503
        await pool.start()
        pool.submit(gate.hold)
        assert (await client.get("/fine")).status_code == 503


async def test_the_apps_own_handler_stays(client_of):
    async def too_many(request, error):
        return JSONResponse(None, 429)

    app = app_that_raises(aiopool.Overloaded(), exception_handlers={aiopool.Overloaded: too_many})
    install(app, aiopool.Pool())
    async with client_of(app) as client:
        assert (await client.get("/")).status_code == 429


def test_an_overloaded_websocket_is_told_to_try_again():
    app = FastAPI()
    install(app, aiopool.Pool())

    @app.websocket("/")
    async def talk(socket: WebSocket, pool: PoolDep):
        await socket.accept()
        raise aiopool.Overloaded

    with TestClient(app).websocket_connect("/") as socket, pytest.raises(WebSocketDisconnect) as closed:
        socket.receive_text()
    assert closed.value.code == 1013


async def test_an_offloaded_handler_keeps_its_parameters_and_its_http_exceptions(pool, client_of):
    app = FastAPI()
    install(app, pool)

    @pool.offload()
    def discount(code: str = ""):
        return len(code)

    @app.post("/{count}")
    @pool.offload()
    def total(count: int, order: Order, off: int = Depends(discount)) -> Order:
        if not count:
            raise HTTPException(status_code=418, detail={"why": "none"}, headers={"X-Why": "none"})
        return Order(price=count * order.price - off)

    async with client_of(app) as client:
        assert (await client.post("/3?code=ab", json={"price": 5})).json() == {"price": 13}
        assert (await client.post("/3", json={"price": "dear"})).status_code == 422
        reply = await client.post("/0", json={"price": 5})
    assert (reply.status_code, reply.json(), reply.headers["X-Why"]) == (418, {"detail": {"why": "none"}}, "none")
    assert [entry["name"] for entry in app.openapi()["paths"]["/{count}"]["post"]["parameters"]] == ["count", "code"]


async def test_pool_dep_needs_no_lifespan_reaches_mounted_apps_and_can_be_overridden(client_of):
    inner, outer, pool = FastAPI(), FastAPI(), aiopool.Pool(1, name="installed")

    @inner.get("/")
    async def name(pool: PoolDep):
        return pool.name if pool is aiopool.default_pool() else await pool.schedule(identity, pool.name)

    async def other_pool():
        return override

    outer.mount("/inner", inner)
    install(outer, pool)
    async with client_of(inner) as alone, client_of(outer) as mounted, aiopool.Pool(1, name="override") as override:
        assert (await alone.get("/")).json() == "aiopool"
        assert (await mounted.get("/inner/")).json() == "installed"
        inner.dependency_overrides[get_pool] = other_pool
        assert (await mounted.get("/inner/")).json() == "override"
    await pool.aclose()


@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ((APIRouter(),), TypeError, "app"),
        ((FastAPI(), "process"), TypeError, "pool"),
        ((FastAPI(), None, "5"), TypeError, "shutdown_timeout"),
        ((FastAPI(), None, -1), ValueError, "shutdown_timeout"),
        ((FastAPI(), None, float("nan")), ValueError, "shutdown_timeout"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, kind, named):
    with pytest.raises(kind, match=f"^{named} must"):
        install(*arguments)


def test_a_missing_package_is_named_and_starlette_alone_will_do(tmp_path):
    source = """
        import importlib, sys

        def attempt(code, missing):
            sys.modules[missing] = None
            try:
                exec(code)
            except ImportError as error:
                print(error)
            del sys.modules[missing]

        attempt("import aiopool.prometheus", "prometheus_client")
        attempt("import aiopool.fastapi", "starlette")
        attempt("from aiopool.fastapi import install, cancel_on_disconnect", "fastapi")
        attempt("from aiopool.fastapi import PoolDep", "fastapi")
    """
    prometheus, starlette, fastapi = run_script(tmp_path, source).splitlines()
    assert "pip install prometheus-client" in prometheus
    assert "pip install fastapi" in starlette
    assert fastapi.startswith("PoolDep needs fastapi")


def test_a_task_groups_errors_are_answered_if_they_are_all_the_pools():
    refusals = ExceptionGroup("outer", [ExceptionGroup("inner", [aiopool.Overloaded()]), aiopool.JobTimeout()])
    install(app := app_that_raises(refusals), aiopool.Pool(1))
    with TestClient(app) as client:
        assert client.get("/").status_code == 503
    install(app := app_that_raises(ExceptionGroup("mixed", [aiopool.Overloaded(), KeyError()])), aiopool.Pool(1))
    with TestClient(app) as client, pytest.raises(ExceptionGroup, match="mixed"):
        client.get("/")
