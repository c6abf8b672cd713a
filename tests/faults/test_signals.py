"""Signals that reach workers, and what jobs do to signals."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import aiopool

from ..support import until
from .tools import alive


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
async def test_a_signal_to_every_process_leaves_the_decision_to_the_owner(processes, gate, signum):
    job = processes.submit(gate.hold, "finished")
    fork_server = psutil.Process((await gate.entered())[0]).parent()
    family = [fork_server, *fork_server.children()]
    for process in family:
        process.send_signal(signum)
    assert await processes.schedule(abs, -1) == 1
    gate.open()
    assert await job == "finished"
    assert all(alive(process.pid) for process in family)
    assert processes.stats().restarts == 0


def terminate_a_program():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        child.terminate()
        return child.wait()


def terminate_a_fork():
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    child.start()
    child.terminate()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("job", [terminate_a_program, terminate_a_fork])
async def test_a_jobs_children_can_still_be_terminated(processes, job):
    assert await processes.schedule(job) == -signal.SIGTERM


def signal_state():
    handlers = [repr(signal.getsignal(signum)) for signum in signal.Signals]
    return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, ()), signal.getitimer(signal.ITIMER_REAL)


CHANGES = {
    "ignores all": lambda: [signal.signal(n, signal.SIG_IGN) for n in {*signal.Signals} - {9, signal.SIGSTOP}],
    "resets all": lambda: [signal.signal(n, signal.SIG_DFL) for n in {*signal.Signals} - {9, signal.SIGSTOP}],
    "blocks all": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
    "leaves an alarm": lambda: signal.alarm(100),
    "leaves a timer": lambda: signal.setitimer(signal.ITIMER_REAL, 100, 100),
    "mixes both": lambda: (signal.alarm(100), signal.setitimer(signal.ITIMER_REAL, 0)),
    "mixes them the other way": lambda: (signal.setitimer(signal.ITIMER_REAL, 100), signal.alarm(0)),
    "holds one back": lambda: (
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]),
        signal.raise_signal(signal.SIGALRM),
    ),
}


def change_signals(name):
    CHANGES[name]()


@pytest.mark.parametrize("name", CHANGES)
async def test_what_a_job_does_to_signals_does_not_affect_the_next(make_pool, name):
    pool = await make_pool("process", 1, kill_grace=0.05)
    before = await pool.schedule(signal_state)
    await pool.schedule(change_signals, name)
    assert await pool.schedule(signal_state) == before


def handle_usr2():
    signal.signal(signal.SIGUSR2, print)


async def test_handlers_from_an_initializer_or_an_import_stay(make_pool, tmp_path, monkeypatch):
    (tmp_path / "handles_winch.py").write_text("import signal\nsignal.signal(signal.SIGWINCH, print)\n")
    monkeypatch.syspath_prepend(tmp_path)
    pool = await make_pool("process", 1, process_initializer=handle_usr2)
    await pool.schedule(exec, "import handles_winch")
    assert await pool.map(signal.getsignal, [signal.SIGUSR2, signal.SIGWINCH]) == [print, print]


async def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    await until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.parametrize("when", ["idle", "running"])
async def test_a_stopped_worker_does_not_defeat_a_timeout(make_pool, when):
    pool = await make_pool("process", 1, kill_grace=0.02)
    pid = await pool.schedule(os.getpid)
    if when == "idle":
        await stop(pid)
    with pytest.raises(aiopool.JobTimeout):
        await pool.schedule(os.kill, pid, signal.SIGSTOP, timeout=0.05)
    assert await pool.schedule(os.getpid) != pid


async def test_a_stopped_fork_server_still_replaces_a_worker(make_pool):
    pool = await make_pool("process", 1, kill_grace=0.02)
    await stop(await pool.schedule(os.getppid))
    with pytest.raises(aiopool.WorkerDied):
        await pool.schedule(os._exit, 1)
    assert await pool.schedule(abs, -1) == 1


@pytest.mark.parametrize("busy", [False, True])
async def test_closing_ends_stopped_processes(make_pool, busy, caplog):
    pool = await make_pool("process", 1, kill_grace=0.02)
    pids = await pool.schedule(os.getpid), await pool.schedule(os.getppid)
    for pid in pids:
        await stop(pid)
    calls = [asyncio.wrap_future(pool.as_executor().submit(time.sleep, 100))] if busy else []
    await pool.aclose(cancel=True)
    await asyncio.gather(*calls, return_exceptions=True)
    assert not any(map(alive, pids))
    assert not caplog.records
