"""Ways to hold workers, and to act on a pool from further loops."""

import asyncio
import threading
from pathlib import Path

from aiopool import current_worker_id


class OtherLoop:
    """An event loop on a thread of its own, of the same kind as the test's."""

    def __init__(self):
        self._loop = type(asyncio.get_running_loop())()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    async def call(self, fn, *args, **options):
        """Return ``fn(*args, **options)``, called on that loop."""

        async def call():
            return fn(*args, **options)

        return await self.wait(call())

    async def wait(self, awaitable):
        """Return the result of a coroutine, or of one of that loop's futures."""

        async def wait():
            return await awaitable

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(wait(), self._loop))

    def close(self):
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


class Journal:
    """Lines that jobs on any backend append, in the order in which they ran."""

    def __init__(self, path):
        self._path = Path(path)
        self._path.touch()

    def note(self, word):
        with self._path.open("a") as file:
            file.write(f"{word}\n")
        return current_worker_id()

    def read(self):
        return self._path.read_text().split()


def held_id(gate):
    return gate.hold(current_worker_id())


async def occupy(pool, gate, workers):
    """Hold each of these idle workers at the gate, and return the futures."""
    before = len(gate.pids)
    futures = [pool.submit(held_id, gate, hint=(worker, worker + 1)) for worker in workers]
    await gate.entered(before + len(futures))
    return futures
