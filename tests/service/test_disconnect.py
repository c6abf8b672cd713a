import asyncio
from contextvars import ContextVar

import pytest

import aiopool

from ..support import identity, until, until_cancelled

pytest.importorskip("fastapi")

from fastapi import FastAPI, Request
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

from aiopool.fastapi import cancel_on_disconnect, install

SCOPE = {"type": "http", "method": "POST", "path": "/", "headers": [], "query_string": b""}


class Client:
    """The server's end of one request, driven step by step."""

    def __init__(self, *chunks, more=False):
        self.messages, self.reads, self.sent = asyncio.Queue(), 0, []
        self.request = Request(dict(SCOPE), self.receive)
        self.upload(*chunks or [b""], more=more)

    def upload(self, *chunks, more=False):
        for number, chunk in enumerate(chunks, 1):
            self.messages.put_nowait({"type": "http.request", "body": chunk, "more_body": more or number < len(chunks)})

    def leave(self):
        self.messages.put_nowait({"type": "http.disconnect"})

    async def receive(self):
        self.reads += 1
        return await self.messages.get()

    async def send(self, message):
        self.sent.append(message)

    def call(self, app):
        return asyncio.create_task(app({**SCOPE, "asgi": {"spec_version": "2.4"}}, self.receive, self.send))

    def watch(self, awaitable):
        return asyncio.create_task(cancel_on_disconnect(self.request, awaitable))


async def turns(count=50):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("how", ["schedule", "submit", "map"])
async def test_leaving_stops_the_work(pool, gate, how):
    client = Client(b"unread")
    watched = client.watch(getattr(pool, how)(until_cancelled, [gate] if how == "map" else gate))
    await gate.entered()
    client.leave()
    with pytest.raises(ClientDisconnect):
        await watched
    await gate.entered(2)
    assert not watched.cancelling()


async def test_it_waits_without_polling_and_leaves_no_task(pool, gate):
    client, before = Client(), asyncio.all_tasks()
    watched = client.watch(pool.schedule(gate.hold, 7))
    await gate.entered()
    await turns()
    gate.open()
    assert (await watched, client.reads) == (7, 2)
    await turns()
    assert asyncio.all_tasks() == before


async def test_errors_pass_through_even_timeouts(pool, gate):
    with pytest.raises(aiopool.JobTimeout):
        await Client().watch(pool.schedule(until_cancelled, gate, timeout=0.01))


@pytest.mark.parametrize("also_leaves", [False, True])
async def test_the_handlers_own_cancellation_stays_one(also_leaves):
    client, work = Client(), asyncio.Future()

    async def slow_to_end():
        try:
            await asyncio.Future()
        finally:
            await work

    watched = client.watch(slow_to_end())
    await turns()
    watched.cancel()
    await turns()
    client.leave() if also_leaves else work.set_result(None)
    with pytest.raises(asyncio.CancelledError):
        await watched


async def test_the_work_runs_in_the_handlers_context():
    variable = ContextVar("variable")

    async def work():
        variable.set("inside")

    await cancel_on_disconnect(Client().request, work())
    assert variable.get() == "inside"


async def test_a_body_can_be_read_before_during_or_after():
    before, during, after = (Client(b"a", b"b", b"c") for _ in range(3))
    await before.request.body()
    await before.watch(turns())
    assert await during.watch(during.request.body()) == b"abc"
    await after.watch(turns())
    assert (await before.request.body(), await after.request.body()) == (b"abc", b"abc")


async def test_a_body_that_is_half_read_and_still_arriving_loses_nothing():
    client = Client(b"a", b"b", more=True)
    stream = client.request.stream()
    assert await anext(stream) == b"a"
    await client.watch(turns())
    client.upload(b"c", more=True)
    await client.watch(turns())
    client.upload(b"d")
    assert b"".join([chunk async for chunk in stream]) == b"bcd"


async def test_an_endless_upload_is_not_read_without_end():
    client = Client(*[bytes(1 << 20)] * 40)
    await client.watch(turns(500))
    assert client.reads == 16
    assert len(await client.request.body()) == 40 << 20


async def test_one_disconnect_ends_every_watch_now_and_later():
    client, works = Client(), [asyncio.Future() for _ in range(3)]
    watches = [client.watch(work) for work in works[:2]]
    assert await client.watch(asyncio.sleep(0, 7)) == 7
    client.leave()
    await asyncio.wait(watches)
    for watched in *watches, client.watch(works[2]):
        with pytest.raises(ClientDisconnect):
            await watched
    assert all(work.cancelled() for work in works)
    await client.request.body()
    assert await client.request.is_disconnected()


async def test_a_middleware_that_replays_the_body_causes_no_spinning():
    reads = []

    async def replay():
        reads.append(None)
        return {"type": "http.request", "body": b"again"}

    request = Request(SCOPE, replay)
    await cancel_on_disconnect(request, turns())
    assert (await request.body(), len(reads)) == (b"again", 2)


async def test_an_error_in_receiving_ends_the_work_and_reaches_the_handler():
    async def refuse():
        raise OverflowError("too large")

    work = asyncio.Future()
    with pytest.raises(OverflowError, match="too large"):
        await cancel_on_disconnect(Request(SCOPE, refuse), work)
    assert work.cancelled()


async def test_a_wrong_request_is_refused(pool):
    with pytest.raises(TypeError, match="request must"):
        await cancel_on_disconnect(None, pool.schedule(identity, 1))


@pytest.mark.parametrize("middleware", [False, True])
async def test_an_app_ends_the_request_quietly_even_without_install(pool, gate, caplog, middleware):
    app, client = FastAPI(), Client(b"un", b"read")
    if middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))

    @app.post("/")
    async def handler(request: Request):
        await cancel_on_disconnect(request, pool.schedule(until_cancelled, gate))

    call = client.call(app)
    await gate.entered()
    client.leave()
    await call
    await gate.entered(2)
    assert (client.sent[0]["status"], caplog.text) == (499, "")


@pytest.mark.parametrize("steps", range(10))
async def test_behind_a_middleware_no_chunk_is_lost_whenever_the_work_ends(steps):
    app, client = FastAPI(), Client(b"a", b"b", b"c")
    app.middleware("http")(lambda request, call_next: call_next(request))

    @app.post("/")
    async def handler(request: Request):
        await cancel_on_disconnect(request, turns(steps))
        return (await request.body()).decode()

    await client.call(app)
    assert client.sent[1]["body"] == b'"abc"'


async def test_a_disconnect_in_mid_stream_ends_quietly():
    app, client, work = FastAPI(), Client(), asyncio.Future()
    install(app, aiopool.Pool())

    @app.post("/")
    async def handler(request: Request):
        async def stream():
            yield "first"
            yield await cancel_on_disconnect(request, work)

        return StreamingResponse(stream())

    call = client.call(app)
    await until(lambda: len(client.sent) == 2)
    client.leave()
    await call
    assert work.cancelled()
