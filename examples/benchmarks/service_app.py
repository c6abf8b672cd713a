"""One FastAPI app on any contestant: ``python -m examples.benchmarks.service_app NAME LOOP``. It prints its port."""

import asyncio
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import anyio.to_process
import numpy as np
import uvicorn
from fastapi import FastAPI, Request

import aiopool
from aiopool.fastapi import cancel_on_disconnect, install

# anyio runs this file again in each worker, outside its package.
from examples.benchmarks import jobs
from examples.benchmarks.harness import WORKERS
from examples.benchmarks.service_load import DEADLINE

ARRAY_LENGTH = 1_000_000  # 8 MB.


def make_app(contestant):
    app = FastAPI()
    values = np.arange(ARRAY_LENGTH, dtype=float)

    @app.get("/health")
    async def health():
        return "ok"

    if contestant == "sync def":

        @app.get("/heavy")
        def heavy_on_a_thread(steps: int):
            return jobs.spin(steps)

        return app

    if contestant == "aiopool":
        pool = install(app, aiopool.Pool(processes=WORKERS, backend="process"))

        def call(request, *job):
            return cancel_on_disconnect(request, pool.schedule(*job, queue_timeout=DEADLINE / 2))

    elif contestant == "stdlib":
        executor = ProcessPoolExecutor(WORKERS)

        def call(request, *job):
            return asyncio.get_running_loop().run_in_executor(executor, *job)

    else:
        run_sync = partial(anyio.to_process.run_sync, limiter=anyio.CapacityLimiter(WORKERS))

        def call(request, *job):
            return run_sync(*job)

    @app.get("/heavy")
    async def heavy(request: Request, steps: int):
        return await call(request, jobs.spin, steps)

    @app.get("/array")
    async def array(request: Request):
        result = await call(request, jobs.double, values)
        return bool(np.array_equal(result[::-997], 2 * values[::-997]))

    return app


def main(contestant, loop):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(make_app(contestant), loop=loop, log_level="warning")).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
