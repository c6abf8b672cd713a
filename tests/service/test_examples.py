import asyncio
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from ..support import PATIENCE
from .servers import ROOT, one_loop, serving, uvicorn

pytestmark = one_loop


def png_of(image):
    output = io.BytesIO()
    image.save(output, "PNG")
    return output.getvalue()


async def events_of(reply):
    async for line in reply.aiter_lines():
        if line.startswith("event: "):
            event = line.removeprefix("event: ")
        elif line:
            yield event, json.loads(line.removeprefix("data: "))


async def test_the_image_service_leaves_no_seams_and_refuses_bad_input(tmp_path):
    pytest.importorskip("PIL")
    from PIL import Image, ImageFilter

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (900, 200, 3), np.uint8))
    png = png_of(image)
    async with serving(tmp_path, uvicorn("examples.image_service:app")) as server:
        for radius in 0.5, 7:
            reply = await server.client.post("/blur", params={"radius": radius}, content=png)
            with Image.open(io.BytesIO(reply.content)) as result:
                assert np.array_equal(result, image.filter(ImageFilter.GaussianBlur(radius)))
        for body, status in (b"", 415), (png[:5000], 415), (png_of(Image.new("1", (8000, 8000))), 413):
            assert (await server.client.post("/blur", content=body)).status_code == status
        assert (await server.client.post("/blur?radius=nan", content=png)).status_code == 422


async def test_the_model_server_loads_once_a_worker_and_swaps_under_load(tmp_path):
    pytest.importorskip("fastapi")
    models = {"MODEL_DIR": str(tmp_path / "models")}
    subprocess.run([sys.executable, "-m", "examples.model_server"], cwd=ROOT, env=os.environ | models, check=True)
    inputs, answers, answered = [-1.0, 0.5, 2.0], [], asyncio.Condition()

    async def predict():
        while not finished:
            reply = await server.client.post("/predict", json=inputs)
            answers.append(reply.raise_for_status().json())
            async with answered:
                answered.notify_all()

    async def serves(model):
        enough = len(answers) + 30
        async with answered:
            await answered.wait_for(lambda: len(answers) >= enough)
        assert (await server.client.post("/predict", json=inputs)).json()["model"] == model

    async with serving(tmp_path, uvicorn("examples.model_server:app"), **models) as server:
        finished = False
        async with asyncio.TaskGroup() as clients:
            for _ in range(6):
                clients.create_task(predict())
            await serves("sin")
            for name, status, model in ("cos", 200, "cos"), ("tan", 404, "cos"), ("sin", 200, "sin"):
                assert (await server.client.put(f"/model/{name}")).status_code == status
                await serves(model)
            finished = True
    for answer in answers:
        assert answer["outputs"] == pytest.approx(getattr(np, answer["model"])(inputs), abs=1e-3)
    assert len({answer["worker"] for answer in answers}) <= 2
    assert len({answer["loaded_at"] for answer in answers}) <= 2 * 3


async def test_the_long_job_streams_its_progress_and_stops_when_the_client_leaves(tmp_path):
    async with serving(tmp_path, uvicorn("examples.progress_stream:app")) as server:
        async with server.client.stream("GET", "/primes?below=100000") as reply:
            *progress, result = [event async for event in events_of(reply)]
        assert result == ("result", {"primes": 9592})
        assert progress[-1] == ("progress", {"done": 100_000, "total": 100_000})

        async with server.client.stream("GET", f"/primes?below={10**9}") as reply:
            chunks = reply.aiter_raw()
            assert b"event: progress" in await anext(chunks)
            assert (await server.client.get("/stats")).json()["cancelled"] == 0
            await chunks.aclose()
        async with asyncio.timeout(PATIENCE):
            while not (stats := (await server.client.get("/stats")).json())["cancelled"]:
                await asyncio.sleep(0.01)
        assert (stats["completed"], stats["cancelled"], stats["running"], stats["queued"]) == (1, 1, 0, 0)
