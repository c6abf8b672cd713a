"""Turn records into lines for a terminal, Markdown tables and a chart."""

import re
from collections import defaultdict
from pathlib import Path

from aiopool.bench.units import quantity

from .harness import Row

_COLUMNS = {"work": 58, "aiopool": 11, "against": 44, "ratio": 7, "target": 7, "verdict": 7, "our plain call": 0}
_START, _END = "<!-- benchmarks:start -->", "<!-- benchmarks:end -->"


def rows_of(record):
    return [Row(**fields) for fields in record.get("rows", ())]


def _cells(row):
    peer = row.best_peer
    goal = f"≤ {row.at_most:g}x" if row.at_most is not None else f"≥ {row.target:g}x" if row.target else ""
    return [
        row.name,
        quantity(row.ours, row.unit),
        f"{quantity(row.peers[peer], row.unit)} ({peer})" if peer else "",
        quantity(row.ratio, "x") if peer else "",
        goal,
        {True: "met", False: "MISSED", None: ""}[row.met],
        "" if row.plain is None else quantity(row.plain, row.unit),
    ]


def _aligned(cells):
    return " ".join(cell.ljust(width) for cell, width in zip(cells, _COLUMNS.values(), strict=True)).rstrip()


def heading(title):
    return f"\n{title}\n{_aligned(_COLUMNS)}"


def lines(record, every_peer=False):
    if "skipped" in record:
        yield f"{record['name']}: skipped, {record['skipped']}"
    if "error" in record:
        yield f"{record['name']}: FAILED, {record['error']}"
    for row in rows_of(record):
        yield _aligned(_cells(row))
        if every_peer:
            yield from (f"    {quantity(figure, row.unit):>11}  {peer}" for peer, figure in row.peers.items())


def summary(records):
    verdicts = [row.met for record in records for row in rows_of(record)]
    failed, skipped = (sum(key in record for record in records) for key in ("error", "skipped"))
    seconds = sum(record.get("seconds", 0) for record in records)
    met, missed = verdicts.count(True), verdicts.count(False)
    return f"{met} met, {missed} missed, {failed} failed, {skipped} skipped in {seconds:.0f} s"


def _setting(record):
    found = record["environment"]
    return f"{found['python']}, {found['loop']}" + (", smoke-test sizes" if found["quick"] else "")


def _table(rows):
    body = [[re.sub(r"([\\|*_<`\[])", r"\\\1", cell) for cell in _cells(row)] for row in rows]
    used = [index for index in range(len(_COLUMNS)) if any(cells[index] for cells in body)]
    table = [list(_COLUMNS), ["---"] * len(_COLUMNS), *body]
    return "\n".join("| " + " | ".join(cells[index] for index in used) + " |" for cells in table)


def markdown(records):
    settings = defaultdict(list)
    for record in records:
        if record.get("rows"):
            settings[_setting(record)].append(record)
    parts = []
    for setting, members in settings.items():
        found = members[0]["environment"]
        versions = ", ".join(f"{name} {version}" for name, version in found["packages"].items())
        parts += [f"## {setting}", f"{found['machine']}; {versions}."]
        tables = defaultdict(list)
        for record in members:
            tables[record["title"]] += rows_of(record)
        for title, rows in tables.items():
            parts += [f"### {title}", _table(rows)]
    return "\n\n".join(parts)


def write_markdown(records, path):
    """Replace what stands between the two markers in ``path``. Without them, add the tables at its end."""
    path = Path(path)
    before, _, rest = (path.read_text("utf-8") if path.exists() else "").partition(_START)
    after = rest.partition(_END)[2] or "\n"
    path.write_text(f"{before}{_START}\n\n{markdown(records)}\n\n{_END}{after}", "utf-8")


def write_chart(records, path):
    """Draw the ratios of the headline rows, on the Python and loop that have the most of them."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    settings = defaultdict(list)
    for record in records:
        settings[_setting(record)] += [row for row in rows_of(record) if row.headline and row.peers]
    setting, rows = max(settings.items(), key=lambda item: len(item[1]), default=("", []))
    if not rows:
        raise SystemExit("There is nothing to chart: none of these benchmarks has a headline row.")
    rows.sort(key=lambda row: row.ratio)
    ratios = [row.ratio for row in rows]

    figure = Figure(figsize=(10, 1.3 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, height=0.62, color=colours)
    for index, row in enumerate(rows):
        label = f"{quantity(row.ratio, 'x')}  {row.best_peer}"
        axes.annotate(label, (max(row.ratio, 1), index), (5, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_xscale("log")
    low, high = min(ratios[0] * 0.9, 1), max(ratios[-1], 2) ** 1.45
    ticks = [tick for tick in (0.1, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000, 10000) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xlim=(low, high), xlabel=f"2 workers, {setting}; log scale")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("How many times better aiopool is than the peer named beside each bar", fontweight="bold")
    with rc_context({"svg.hashsalt": "aiopool"}):  # The same figures give the same file.
        figure.savefig(path, dpi=130, metadata={"Date": None})
