"""A long job that streams its progress as server-sent events and stops if the client leaves. It needs FastAPI, uvicorn.

$ uvicorn examples.progress_stream:app
$ curl --no-buffer "localhost:8000/primes?below=5000000"
$ curl localhost:8000/stats
"""

import asyncio
import json
import math
import operator
from typing import Annotated

from fastapi import FastAPI, Query, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

import aiopool
from aiopool.fastapi import cancel_on_disconnect, install

pool = aiopool.Pool(backend="process", max_pending=16, preload=[__name__])
app = FastAPI()
install(app, pool)


def count_primes(start, stop):
    return sum(all(n % divisor for divisor in range(2, math.isqrt(n) + 1)) for n in range(max(start, 2), stop))


async def count(request, below, outbox):
    def send(event, **data):
        outbox.put_nowait(f"event: {event}\ndata: {json.dumps(data)}\n\n")

    def progress(done, total):
        send("progress", done=done, total=total)

    work = pool.parallel_reduce(below, count_primes, operator.add, initial=0, block_size=5000, progress=progress)
    try:
        send("result", primes=await cancel_on_disconnect(request, work))
    except ClientDisconnect:
        pass
    except aiopool.PoolError as error:  # The status has been sent, so it is too late for a 503.
        send("error", error=type(error).__name__)
    finally:
        outbox.put_nowait(None)


async def events(request, below):
    outbox = asyncio.Queue()
    counting = asyncio.create_task(count(request, below, outbox))
    try:
        while (event := await outbox.get()) is not None:
            yield event
        await counting
    finally:
        counting.cancel()


@app.get("/primes")
async def primes(request: Request, below: Annotated[int, Query(ge=0, le=10**9)]):
    return StreamingResponse(events(request, below), media_type="text/event-stream")


@app.get("/stats")
async def stats():
    return pool.stats()
