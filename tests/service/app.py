"""The app of the tests that run real servers. GATE names a file that holds their pickled gate."""

import os
import pickle
from pathlib import Path

import numpy as np
from fastapi import FastAPI, Request

import aiopool
from aiopool.fastapi import PoolDep, cancel_on_disconnect, install

from ..support import until_cancelled

pool = aiopool.Pool(backend="process")
app = FastAPI()
install(app, pool, shutdown_timeout=0.1)

# As an app may do under `gunicorn --preload`, it has data and workers before the server forks.
table = aiopool.zeros(1000)
table += 1
if os.environ.get("USE_POOL_AT_IMPORT"):
    pool.as_executor().submit(int).result()


def gate():
    return pickle.loads(Path(os.environ["GATE"]).read_bytes())


def look(values):
    return {"worker": os.getpid(), "sum": float(np.sum(values))}


@app.get("/who")
async def who(pool: PoolDep):
    return {"server": os.getpid(), "size": pool.num_workers(), **await pool.schedule(look, table)}


@app.get("/hold")
@pool.offload()
def hold():
    return gate().hold("released")


@app.post("/watched")
async def watched(request: Request):
    await cancel_on_disconnect(request, pool.schedule(until_cancelled, gate()))


@app.post("/late-body")
async def late_body(request: Request):
    await cancel_on_disconnect(request, pool.schedule(gate().hold))
    return (await request.body()).decode()
