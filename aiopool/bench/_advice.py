"""From measurements to a recommendation."""

from collections.abc import Sequence

from ._results import Measurement, Recommendation
from .units import quantity

_CLEARLY = 1.15  # A smaller lead than this is within the noise of a short run, so the simpler choice stays.
_STALL = 0.002  # Seconds of median loop lag. Timers round to 1 ms, and a thread keeps the GIL for 5 ms.
_TOLERABLE = 0.6  # The least share of the threads' throughput that is worth taking to end such stalls.
_BRIEF = 0.0002  # Seconds. A loop can run a call this short itself, and nobody will notice.


def recommend(
    name: str, total: int | None, has_args: bool, is_async: bool, measurements: Sequence[Measurement]
) -> Recommendation:
    """Choose among aiopool's backends and a plain call. The first measurement is the serial one."""
    chosen, reason = _choose(measurements[0], _best(measurements, "thread"), _best(measurements, "process"))
    arguments = ["*args"] if has_args else []
    if chosen.runner == "serial":
        arguments = arguments if total is None else ["0", str(total), *arguments]
        code = f"{'await ' if is_async else ''}{name}({', '.join(arguments)})"
    else:
        most = max(m.workers for m in measurements)
        code = _pool_code(chosen, [name, *arguments], total, own_pool=chosen.workers < most)
    return Recommendation(chosen.backend, chosen.workers, chosen.block_size, reason, code)


def _best(measurements: Sequence[Measurement], backend: str) -> Measurement | None:
    """The default set-up of a backend (every worker, automatic blocks), unless another is clearly faster."""
    ours = [m for m in measurements if m.runner == "aiopool" and m.backend == backend and not m.error]
    if not ours:
        return None
    default = max(ours, key=lambda m: (m.block_size is None, m.workers))
    fastest = max(ours, key=lambda m: m.throughput)
    return fastest if fastest.throughput > _CLEARLY * default.throughput else default


def _choose(serial: Measurement, thread: Measurement | None, process: Measurement | None) -> tuple[Measurement, str]:
    working = [m for m in (thread, process) if m is not None]
    if not working:
        return serial, "The function ran on neither backend."
    if serial.p50 < _BRIEF and all(m.throughput < _CLEARLY * serial.throughput for m in working):
        cost = quantity(serial.p50, "s")
        return serial, f"A call takes {cost}, too little to gain from a worker. For many items, aiopool.map batches."
    if thread is None or process is None:
        return working[0], "It is the only backend on which the function ran."
    lead = process.throughput / thread.throughput
    if lead > _CLEARLY:
        return process, f"Processes make {lead:.1f}x as many calls a second as threads."
    if thread.loop_lag_p50 > max(_STALL, 2 * process.loop_lag_p50) and lead > _TOLERABLE:
        lags = quantity(thread.loop_lag_p50, "s"), quantity(process.loop_lag_p50, "s")
        return process, f"Threads hold up the event loop by {lags[0]} at the median, and processes by {lags[1]}."
    if 1 / lead > _CLEARLY:
        return thread, f"Threads make {1 / lead:.1f}x as many calls a second as processes."
    return thread, "Threads are about as fast as processes, and they copy nothing."


def _pool_code(chosen: Measurement, arguments: list[str], total: int | None, *, own_pool: bool) -> str:
    lines = []
    if own_pool:
        kind = "threads" if chosen.backend == "thread" else "processes"
        lines.append(f"pool = aiopool.Pool({kind}={chosen.workers})")
    if chosen.shared_arrays:
        lines.append("args = [await aiopool.share(a) if isinstance(a, np.ndarray) else a for a in args]")
    if chosen.block_size is not None:
        arguments = [*arguments, f"block_size={chosen.block_size}"]
    call = "schedule(" if total is None else f"parallel_for({total}, "
    lines.append(f'await {"pool" if own_pool else "aiopool"}.{call}{", ".join(arguments)}, backend="{chosen.backend}")')
    return "\n".join(lines)
