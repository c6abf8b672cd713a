import asyncio
import os
import pickle
import signal

import pytest

from ..support import PATIENCE, until
from .servers import is_alive, leaving, one_loop, serving, uvicorn

pytestmark = one_loop

APP = "tests.service.app:app"


@pytest.fixture
def serve(tmp_path, gate):
    (tmp_path / "gate").write_bytes(pickle.dumps(gate))
    return lambda command, **options: serving(tmp_path, command, GATE=str(tmp_path / "gate"), **options)


async def answers_of_servers(server, count):
    """Ask until that many server workers have answered, and return the answers."""
    answers = []
    async with asyncio.timeout(PATIENCE):
        while len({answer["server"] for answer in answers}) < count:
            answers += [reply.json() for reply in await asyncio.gather(*(server.client.get("/who") for _ in range(8)))]
    return answers


def assert_each_server_has_its_own_workers(answers):
    assert {answer["sum"] for answer in answers} == {1000}
    pairs = {(answer["server"], answer["worker"]) for answer in answers}
    assert len({worker for _, worker in pairs} - {server for server, _ in pairs}) == len(pairs)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
async def test_a_client_that_leaves_stops_its_job_and_one_that_stays_keeps_its_body(serve, gate, loop):
    body = "".join(map(str, range(400_000)))
    async with serve(uvicorn(APP, "--loop", loop)) as server:
        for number, unread in enumerate([b"", body.encode()]):
            async with leaving(server, "/watched", unread):
                await gate.entered(2 * number + 1)
            await gate.entered(2 * number + 2)
        reply = asyncio.create_task(server.client.post("/late-body", content=body))
        await gate.entered(5)
        gate.open()
        assert (await reply).json() == body


async def test_two_server_workers_share_the_cpus_between_their_pools(serve):
    options = {"starts": 2, "WEB_CONCURRENCY": "2", "AIOPOOL_PROCESSES": ""}
    async with serve(uvicorn(APP, "--workers", "2"), **options) as server:
        answers = await answers_of_servers(server, 2)
    assert_each_server_has_its_own_workers(answers)
    assert max(answer["size"] for answer in answers) <= max(len(os.sched_getaffinity(0)) // 2, 1)


async def test_a_reload_replaces_the_workers(serve, tmp_path):
    (watched := tmp_path / "watched").mkdir()
    (source := watched / "source.py").touch()
    async with serve(uvicorn(APP, "--reload", "--reload-dir", str(watched))) as server:
        before = (await server.client.get("/who")).json()
        server.note_family()
        await until(lambda: source.touch() or "Reloading" in server.log)
        await server.logged("Application startup complete", 2)
        after = (await server.client.get("/who")).json()
        assert not is_alive(before["worker"])
    assert_each_server_has_its_own_workers([before, after])


async def test_gunicorn_forks_an_app_whose_pool_is_running(serve, tmp_path):
    pytest.importorskip("gunicorn")
    flags = "--preload", "--workers", "2", "--bind", "127.0.0.1:0", "--worker-class", "uvicorn.workers.UvicornWorker"
    options = {"starts": 2, "USE_POOL_AT_IMPORT": "1", "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    async with serve(("gunicorn", APP, *flags), **options) as server:
        assert_each_server_has_its_own_workers(await answers_of_servers(server, 2))


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_in_mid_request_lets_the_request_finish(serve, gate, send, signum):
    async with serve(uvicorn(APP)) as server:
        reply = asyncio.create_task(server.client.get("/hold"))
        await gate.entered()
        server.note_family()
        send(server.process.pid, signum)
        await server.logged("Waiting for connections to close")
        gate.open()
        assert (await reply).json() == "released"
        assert await server.ended() in (0, -signum)
    assert "Application shutdown complete" in server.log
    assert "Traceback" not in server.log


async def test_a_stuck_job_does_not_keep_the_server_from_ending(serve, gate):
    async with serve(uvicorn(APP, "--timeout-graceful-shutdown", "0")) as server, leaving(server, "/late-body"):
        await gate.entered()
        assert await server.stop() in (0, -signal.SIGTERM)
    assert "Application shutdown complete" in server.log


async def test_a_killed_worker_costs_one_request_and_a_killed_server_leaves_nothing(serve, gate):
    async with serve(uvicorn(APP)) as server:
        reply = asyncio.create_task(server.client.get("/hold"))
        os.kill((await gate.entered())[0], signal.SIGKILL)
        assert ((await reply).status_code, (await reply).json()) == (500, {"detail": "Internal Server Error"})
        assert (await server.client.get("/who")).status_code == 200
        async with leaving(server, "/late-body"):
            await gate.entered(2)
            assert await server.stop(signal.SIGKILL) == -signal.SIGKILL
