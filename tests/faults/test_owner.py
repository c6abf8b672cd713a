"""Promise 9, and what happens when the process that owns a pool exits, dies or forks."""

import contextlib
import os
import signal

import psutil
import pytest

from ..support import run_script
from .tools import alive, wait_for

BUSY_OWNER = """
    import asyncio, sys, tempfile
    import aiopool
    from tests.faults import jobs
    from tests.support import Gate

    async def main():
        gate, array = Gate(tempfile.mkdtemp(dir=".")), aiopool.zeros(1 << 20)
        pool = aiopool.Pool(1, 2, "process")
        await pool.schedule(jobs.start_children)
        calls = [pool.schedule(jobs.hold_gil, gate, array), pool.parallel_for(9, jobs.Ignoring(jobs.hold_gil, gate))]
        tasks = [asyncio.create_task(call) for call in calls]
        await gate.entered(2)
        {extra}
        print("busy")
        await asyncio.wait(tasks)

    {run}(main())
"""


def start_busy_owner(launch, run="asyncio.run", extra=""):
    owner = launch(BUSY_OWNER.format(run=run, extra=extra))
    assert owner.stdout.readline() == "busy\n", owner.stderr.read()
    family = psutil.Process(owner.pid).children(recursive=True)
    assert len(family) >= 5  # The fork server, two workers and two of their children.
    return owner, family


def all_ended(family):
    try:
        return wait_for(lambda: not any(alive(member.pid) for member in family))
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_a_killed_owner(launch, signum):
    owner, family = start_busy_owner(launch)
    owner.send_signal(signum)
    assert all_ended(family)
    assert owner.communicate(timeout=30) == ("", "")


def test_nothing_outlives_a_killed_owner_whose_forked_child_lives_on(launch):
    fork = "import os, warnings; warnings.simplefilter('ignore'); os.fork() or (sys.stdin.read(), os._exit(0))"
    owner, family = start_busy_owner(launch, extra=fork)
    (forked,) = [member for member in family if member.cmdline() == psutil.Process(owner.pid).cmdline()]
    owner.kill()
    assert all_ended([member for member in family if member != forked])
    assert alive(forked.pid)
    owner.stdin.close()
    assert all_ended([forked])


def test_workers_do_not_outlive_an_owner_and_a_fork_server_killed_together(launch):
    owner, family = start_busy_owner(launch)
    (fork_server,) = psutil.Process(owner.pid).children()
    escaped = [member for member in family if os.getsid(member.pid) == member.pid]
    fork_server.suspend()
    owner.kill()
    fork_server.kill()
    for member in escaped:  # With both gone, nobody knows of a process that has left its session.
        member.kill()
    assert all_ended(family)


@pytest.mark.parametrize("run", ["asyncio.run", "aiopool.run"])
def test_ctrl_c_gives_one_traceback(launch, run):
    owner, family = start_busy_owner(launch, run)
    os.killpg(owner.pid, signal.SIGINT)
    errors = owner.communicate(timeout=30)[1]
    assert owner.returncode == -signal.SIGINT
    assert errors.endswith("\nKeyboardInterrupt\n")
    assert errors.count("KeyboardInterrupt\n") == 1
    # asyncio itself shows the main task's CancelledError as the context.
    assert errors.count("Traceback") == 1 + errors.count("During handling of the above exception") <= 2
    assert not any(alive(member.pid) for member in family)


def test_no_socket_file_or_named_memory(launch):
    owner, family = start_busy_owner(launch)
    for process in psutil.Process(owner.pid), *family:
        assert [link for link in process.net_connections("all") if link.laddr] == []
        paths = [part.path for part in process.memory_maps()] + [file.path for file in process.open_files()]
        assert [path for path in paths if path.startswith("/dev/shm")] == []
    owner.kill()
    assert all_ended(family)


def test_no_signal_handler_and_no_second_import_of_main(tmp_path):
    source = """
        import asyncio, signal
        import aiopool

        print("imported")
        handlers = lambda: [signal.getsignal(signum) for signum in signal.valid_signals()]

        async def main():
            before = handlers()
            await aiopool.schedule(lambda: 1, backend="process")
            await aiopool.schedule(lambda: 1)
            print(handlers() == before, signal.set_wakeup_fd(-1), signal.pthread_sigmask(signal.SIG_BLOCK, []))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "imported\nTrue -1 set()\n"


@pytest.mark.parametrize("disposition", ["SIGCHLD, signal.SIG_IGN", "SIGPIPE, signal.SIG_DFL"])
def test_crashes_are_survived_whatever_the_owner_does_with_signals(tmp_path, disposition):
    source = f"""
        import asyncio, os, signal, time
        import aiopool

        signal.signal(signal.{disposition})

        async def main():
            async with aiopool.Pool(0, 1, "process") as pool:
                for victim in [os.getpid] * 10 + [os.getppid]:
                    os.kill(await pool.schedule(victim), signal.SIGKILL)
                    time.sleep(0.001)
                    await pool.schedule(int)
                await pool.schedule(time.sleep, 0.05)
                try:
                    await pool.schedule(os._exit, 3)
                except aiopool.WorkerDied:
                    print("survived")

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "survived\n"


def test_exit_drops_the_queue_ends_processes_and_waits_for_threads(launch):
    owner = launch("""
        import asyncio, sys, tempfile, time
        import aiopool
        from tests.faults import jobs
        from tests.support import Gate

        pool, gate = aiopool.Pool(1, 1), Gate(tempfile.mkdtemp(dir="."))

        def slow():
            gate.mark()
            print(sys.stdin.readline().strip())

        async def main():
            pool.submit(jobs.hold_gil, gate, backend="process", kill_grace=float("inf"))
            print(*await gate.entered())
            pool.submit(slow)
            for backend in "thread", "process":
                pool.submit(print, "a queued job ran", backend=backend)
            await gate.entered(2)

        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        import warnings; warnings.simplefilter("ignore", ResourceWarning)  # The loop stays open on purpose.
    """)
    worker = int(owner.stdout.readline())
    wait_for(lambda: not alive(worker))
    assert owner.communicate("waited for\n", timeout=30) == ("waited for\n", "")
    assert owner.returncode == 0


def test_a_thread_can_use_the_pool_after_the_main_thread_has_ended(tmp_path):
    source = """
        import asyncio, threading
        import aiopool

        def late():
            threading.main_thread().join()
            for backend in "thread", "process":
                print(asyncio.run(aiopool.schedule(len, bytes(1 << 20), backend=backend)))

        threading.Thread(target=late).start()
    """
    assert run_script(tmp_path, source) == "1048576\n1048576\n"


def test_workers_outlive_the_thread_that_first_used_them(tmp_path):
    source = """
        import asyncio, os
        from concurrent.futures import ThreadPoolExecutor
        import aiopool

        pool = aiopool.Pool(0, 1, "process")
        with ThreadPoolExecutor(1) as thread:
            first = thread.submit(asyncio.run, pool.schedule(os.getpid)).result()
        print(asyncio.run(pool.schedule(os.getpid)) == first)
    """
    assert run_script(tmp_path, source) == "True\n"


@pytest.mark.parametrize("leave", ["sys.exit()", "os._exit(0)", "asyncio.run(pool.aclose()); sys.exit()"])
def test_a_forked_child_starts_afresh_and_leaves_the_parents_pool_alone(launch, leave):
    owner = launch(f"""
        import asyncio, os, sys, tempfile, time, warnings
        import numpy as np
        import aiopool
        from tests.support import Gate

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pool, gate = aiopool.Pool(1, 2, "process"), Gate(tempfile.mkdtemp(dir="."))

        async def use():
            assert await pool.schedule(abs, -1, backend="thread") == 1
            assert await handle(1) == 5
            return await pool.schedule(os.getppid), await pool.schedule(np.full, 1 << 16, os.getpid())

        handle = asyncio.run(pool.register(max, 5))
        fork_server, result = asyncio.run(use())
        bystander = pool.as_executor().submit(gate.hold, 7)
        while not gate.pids:
            time.sleep(0.002)
        if not (child := os.fork()):
            assert asyncio.run(use())[0] != fork_server
            result[:] = 0
            {leave}
        assert os.waitpid(child, 0)[1] == 0
        gate.open()
        print(bystander.result(), asyncio.run(use())[0] == fork_server, (result == os.getpid()).all(), len(gate.pids))
    """)
    assert owner.communicate(timeout=60) == ("7 True True 1\n", "")


def test_forking_while_the_pool_is_busy(launch):
    owner = launch("""
        import asyncio, os, threading, warnings
        import numpy as np
        import aiopool

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pool, done = aiopool.Pool(2, 2, max_jobs_per_worker=20), threading.Event()

        async def flood():
            while not done.is_set():
                jobs = [pool.submit(np.ones, 9000, backend=backend) for backend in ["thread", "process"] * 20]
                assert all(result.all() for result in await asyncio.gather(*jobs))

        asyncio.run(pool.start())
        thread = threading.Thread(target=asyncio.run, args=[flood()])
        thread.start()
        for _ in range(30):
            if not (child := os.fork()):
                os._exit(asyncio.run(pool.schedule(len, aiopool.zeros(7))))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        done.set()
        thread.join()
    """)
    assert owner.communicate(timeout=60) == ("", "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_daemonic_process(launch, method):
    owner = launch(f"""
        import asyncio, multiprocessing, os
        import aiopool

        def worker_pid():
            return os.getpid()

        def main():
            print(asyncio.run(aiopool.schedule(worker_pid, backend="process")))

        if __name__ == "__main__":
            daemon = multiprocessing.get_context({method!r}).Process(target=main, daemon=True)
            daemon.start()
            daemon.join()
    """)
    output, errors = owner.communicate(timeout=60)
    assert errors == ""
    wait_for(lambda: not alive(int(output)))


def test_an_owner_whose_standard_streams_are_closed(tmp_path):
    source = """
        import asyncio, os
        import aiopool

        out = os.dup(1)
        async def main():
            for fd in 0, 1, 2:
                os.close(fd)
            os.write(out, b"%d" % await aiopool.schedule(lambda: print("lost") or 7, backend="process"))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "7"


@pytest.mark.parametrize("leave", ["sys.exit(3)", "return"])
def test_a_child_that_a_job_forks_runs_no_other_work(tmp_path, backend, leave):
    source = f"""
        import asyncio, os, sys, warnings
        import aiopool

        warnings.simplefilter("ignore", DeprecationWarning)
        runs, codes = aiopool.zeros((2, 3000), int)

        def item(index):
            runs[index] += 1
            if index % 1000 == 500:
                if not (pid := os.fork()):
                    {leave}
                codes[index] = 10 + os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        async def main():
            async with aiopool.Pool(1, 1, {backend!r}) as pool:
                await pool.map(item, range(3000), return_exceptions=True)
                await pool.parallel_for(3000, lambda start, stop: item(start), block_size=1)
                await asyncio.gather(*[pool.submit(item, index) for index in range(3000)])
            print(set(runs.tolist()), set(codes[500::1000].tolist()))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == f"{{3}} {{{10 if leave == 'return' else 13}}}\n"


def test_a_fork_waits_while_the_fork_server_is_launched(tmp_path):
    source = """
        import asyncio, os, subprocess, threading, warnings
        import aiopool

        warnings.simplefilter("ignore", DeprecationWarning)
        launching, forking, launched = threading.Event(), threading.Event(), []

        class Held(subprocess.Popen):
            def __init__(self, *args, **options):
                launching.set()
                forking.wait()
                super().__init__(*args, **options)
                launched.append(True)

        async def main():
            subprocess.Popen = Held
            pool = aiopool.Pool(0, 1, "process")
            job = pool.submit(abs, -1)
            launching.wait()
            os.register_at_fork(before=forking.set)
            if not (pid := os.fork()):
                os._exit(len(launched))
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), await job)

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "1 1\n"
