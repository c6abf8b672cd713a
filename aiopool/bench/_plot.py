"""The picture of a comparison."""

import os
from collections.abc import Sequence

from ._results import Measurement
from .units import quantity

try:
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ImportError("a plot needs matplotlib, which is aiopool's `plot` extra: pip install matplotlib") from error

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())
_COLOURS = {"inline": "#666666", "thread": "#2a6fb0", "process": "#d9730d"}


def draw(title: str, measurements: Sequence[Measurement], path: str | os.PathLike[str]) -> None:
    working = [m for m in measurements if not m.error]
    swept = [m for m in working if m.runner == "aiopool" and m.block_size is not None]
    main = [m for m in working if m not in swept]
    columns = 3 if swept else 2
    figure = Figure(figsize=(5.4 * columns, 4.6), layout="constrained")
    figure.suptitle(title, fontweight="bold", parse_math=False)
    panels = [figure.add_subplot(1, columns, index + 1) for index in range(columns)]
    _scaling(panels[0], main)
    _latency(panels[1], main)
    if swept:
        _block_sizes(panels[2], swept, main)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=120)


def _scaling(axes: Axes, measurements: list[Measurement]) -> None:
    serial, *pooled = measurements
    for label in dict.fromkeys(m.label for m in pooled):
        line = [m for m in pooled if m.label == label]
        style = "o-" if line[0].runner == "aiopool" else "x"
        colour = _COLOURS[line[0].backend]
        axes.plot([m.workers for m in line], [m.throughput for m in line], style, ms=8, color=colour, label=label)
    axes.axhline(serial.throughput, color=_COLOURS["inline"], linestyle="--", label="serial")
    axes.set_xticks(sorted({m.workers for m in measurements}))
    axes.set(title="Scaling (higher is better)", xlabel="workers")
    _throughput_axis(axes, measurements)


def _latency(axes: Axes, measurements: list[Measurement]) -> None:
    rows = range(len(measurements))
    p50, p99 = [m.p50 for m in measurements], [m.p99 for m in measurements]
    axes.hlines(rows, p50, p99, color="#bbbbbb")
    axes.plot(p50, rows, "o", color="#222222", label="call p50")
    axes.plot(p99, rows, "o", color="#222222", fillstyle="none", label="call p99")
    lags = [max(m.loop_lag_p99, 1e-6) for m in measurements]
    axes.plot(lags, rows, "|", color="#c0392b", ms=14, mew=2, label="loop lag p99")
    axes.set_yticks(rows, [m.label if m.runner == "serial" else f"{m.label} x{m.workers}" for m in measurements])
    axes.set(title="Latency (lower is better)", xscale="log", xlabel="time, log scale")
    low, high = axes.get_xlim()
    steps = (1, 2, 5) if high / low < 80 else (1,)
    ticks = [tick for power in range(-8, 4) for step in steps if low <= (tick := step * 10.0**power) <= high]
    axes.set_xticks(ticks or [low, high], [quantity(tick, "s") for tick in ticks or [low, high]])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="x", color="#eeeeee")


def _block_sizes(axes: Axes, swept: list[Measurement], main: list[Measurement]) -> None:
    automatic = [m for m in main if m.runner == "aiopool" and m.workers == swept[0].workers]
    for auto in automatic:
        line, colour = [m for m in swept if m.backend == auto.backend], _COLOURS[auto.backend]
        sizes = [m.block_size or 0 for m in line]
        axes.plot(sizes, [m.throughput for m in line], "o-", color=colour, label=auto.backend)
        axes.axhline(auto.throughput, color=colour, linestyle=":", label=f"{auto.backend}, automatic")
    axes.set(title=f"Block size, {swept[0].workers} workers", xscale="log", xlabel="block_size, log scale")
    _throughput_axis(axes, swept + automatic)


def _throughput_axis(axes: Axes, measurements: list[Measurement]) -> None:
    axes.set(ylabel="calls a second", ylim=(0, 1.1 * max(m.throughput for m in measurements)))
    axes.yaxis.set_major_formatter(lambda value, _: quantity(value, ""))
