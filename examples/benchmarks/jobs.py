"""What the workers run. Every peer's workers import this module, so it imports next to nothing at the top."""

import os
import time


def echo(value):
    return value


def nap(seconds):
    time.sleep(seconds)
    return os.getpid()


def fail(value):
    raise ValueError(value)


def fail_rarely(value):
    return value if value % 100 else fail(value)


def catch_rarely(value):
    try:
        return fail_rarely(value)
    except ValueError as error:
        return error


def hold(path):
    """Say that this job has started, by a byte in the file, and keep the worker until the file is gone."""
    with open(path, "ab") as file:
        file.write(b".")
    while os.path.exists(path):
        time.sleep(0.001)


def crash():
    os._exit(1)


def burn(seconds):
    """Keep a CPU busy for that long by the clock, in pure Python."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass
    return seconds


def spin(steps):
    """A fixed amount of pure-Python work, whose result is `spun`."""
    total = 0
    for step in range(steps):
        total += step
    return total


def spun(steps):
    return steps * (steps - 1) // 2


async def echo_async(value):
    return value


class Adder:
    def __init__(self, amount):
        self.amount = amount

    def add(self, value):
        return value + self.amount


# What the users of a peer write around a job that it cannot take as it is.

_runners = {}


def run_async(fn, *args):
    """Run an ``async def`` on a loop that this worker keeps, which is far cheaper than ``asyncio.run``."""
    import asyncio
    import atexit
    import threading

    worker = os.getpid(), threading.get_ident()
    if worker not in _runners:
        _runners[worker] = asyncio.new_event_loop()
        atexit.register(_runners[worker].close)
    return _runners[worker].run_until_complete(fn(*args))


def run_cloudpickled(payload):
    import pickle

    import cloudpickle

    fn, args = pickle.loads(payload)
    return cloudpickle.dumps(fn(*args))


# Arrays.


def double(array):
    return array * 2


def pick(array, index):
    return float(array[index])


def total(array):
    return float(array.sum())


def small_array(length):
    import numpy as np

    return int(np.arange(length).sum())


def expression(x):
    return (x * x + 3.0) * x - 2.0 * x + 1.0


def expression_block(start, stop, source, out):
    out[start:stop] = expression(source[start:stop])


def expression_sum(x):
    return total(expression(x))


def sum_block(start, stop, source):
    return expression_sum(source[start:stop])


def read_all(array, seconds):
    """Touch every page, and stay long enough for the next such job to go to another worker."""
    return total(array), nap(seconds)


# Ranges.


def no_op_block(start, stop):
    pass


def occupy(backend, seconds):
    """Hold a worker for that long. On a thread it sleeps, to leave the GIL free as numpy does."""
    (time.sleep if backend == "thread" else burn)(seconds)
    return seconds


def occupy_block(start, stop, backend, seconds_each):
    occupy(backend, (stop - start) * seconds_each)


def steps_of(shape, index, count):
    """The work in one item. Every shape averages about 100 steps."""
    if shape == "skewed":  # Nine tenths of the work is in the last twentieth of the range.
        return 1800 if index >= count - count // 20 else 10
    return 100


def python_items(start, stop, shape, count):
    if shape == "fixed_cost":
        spin(300_000)  # About 10 ms, as to open a file or build a table.
    return [spin(steps_of(shape, index, count)) for index in range(start, stop)]


def python_block(start, stop, shape, count, out):
    out[start:stop] = python_items(start, stop, shape, count)


def python_sum(start, stop):
    return sum(index * index for index in range(start, stop))
