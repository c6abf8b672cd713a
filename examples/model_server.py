"""A model server that loads its model once in each worker, and swaps it while it serves. It needs FastAPI and uvicorn.

$ python -m examples.model_server        # Fits two small models and saves them in MODEL_DIR, by default ./models.
$ uvicorn examples.model_server:app
$ curl --json "[0.5, 1.0]" localhost:8000/predict
$ curl -X PUT localhost:8000/model/cos
"""

import os
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import fastapi
import numpy as np
from pydantic import Field

import aiopool
from aiopool.fastapi import cancel_on_disconnect, install

MODEL_DIR = Path(os.environ.get("MODEL_DIR", "models"))
Inputs = Annotated[list[Annotated[float, Field(ge=-3, le=3)]], fastapi.Body(max_length=10_000)]


def features(inputs, centres):
    return np.exp(-(np.subtract.outer(inputs, centres) ** 2))


class Model:
    """A regression on radial basis functions."""

    def __init__(self, name):
        with np.load(MODEL_DIR / f"{name}.npz") as saved:
            self.centres, self.weights = saved["centres"], saved["weights"]
        self.name, self.loaded_at = name, time.time()

    def predict(self, inputs):
        outputs = features(inputs, self.centres) @ self.weights
        return {"model": self.name, "worker": os.getpid(), "loaded_at": self.loaded_at, "outputs": outputs.tolist()}


async def load(name):
    """Each worker runs ``Model(name)`` in turn, while the others go on serving."""
    return await pool.register(Model.predict, setup=partial(Model, name), queue_timeout=5)


@asynccontextmanager
async def lifespan(app):
    app.state.predict = await load("sin")
    yield
    await app.state.predict.release()


pool = aiopool.Pool(backend="process", max_pending=256, preload=[__name__])
app = fastapi.FastAPI(lifespan=lifespan)
install(app, pool)


@app.post("/predict")
async def predict(request: fastapi.Request, inputs: Inputs):
    return await cancel_on_disconnect(request, app.state.predict(inputs))


@app.put("/model/{name}")
async def swap(name: Annotated[str, fastapi.Path(pattern=r"^[\w-]{1,64}$")]):
    try:
        new = await load(name)
    except FileNotFoundError:
        raise fastapi.HTTPException(404, "There is no model of that name.") from None
    old, app.state.predict = app.state.predict, new
    await old.release()  # The calls that it has in flight end first.
    return {"model": name}


if __name__ == "__main__":
    MODEL_DIR.mkdir(parents=True, exist_ok=True)
    samples, centres = np.linspace(-3, 3, 1000), np.linspace(-4, 4, 20)
    for target in np.sin, np.cos:
        weights = np.linalg.lstsq(features(samples, centres), target(samples))[0]
        np.savez(MODEL_DIR / f"{target.__name__}.npz", centres=centres, weights=weights)
