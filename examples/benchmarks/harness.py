"""What a benchmark is written with: ``@benchmark``, ``Bench``, ``Row`` and ``Skip``."""

import importlib
import itertools
import sys
from dataclasses import KW_ONLY, dataclass
from functools import partial

from aiopool.bench.timing import interleave, median, time_calls

GROUPS = (
    "whole",
    "calls",
    "arrays",
    "loops",
    "steps",
    "maps",
    "latency",
    "lifecycle",
    "simulation",
    "service",
    "cluster",
    "sweep",
    "scaling",
)
WORKERS = 2
BACKENDS = ("thread", "process")

_FINALISTS = 4  # The most peers that go on from the first round.
_HOPELESS = 2  # A peer this many times worse than the best one in the first round does not go on.


class Skip(Exception):
    """This benchmark cannot run here. The message says why."""


class WrongResult(Exception):
    """A contestant returned something other than the right answer."""


def require(condition, message):
    if not condition:
        raise WrongResult(message)


def equal_to(expected):
    """Return a check that a result equals ``expected``."""

    def check(result):
        if result != expected:
            raise WrongResult(f"expected {expected!r:.200}, got {result!r:.200}")

    return check


def higher_is_better(unit):
    return unit not in ("s", "B", "x")


@dataclass
class Row:
    """One line of a table.

    ``peers`` holds the figures that ``ours`` is judged against, by name; the best of them counts. ``unit`` is "s",
    "B" or "x", where lower is better, or anything else, such as "/s" or "%", where higher is better.
    """

    name: str
    ours: float
    peers: dict[str, float]
    plain: float | None = None  # Our own plain call, shown beside ``ours`` and not judged.
    _: KW_ONLY
    unit: str = "s"
    target: float | None = None  # We are at least this many times better than the best peer.
    at_most: float | None = None  # Instead of a target: we cost at most this many times as much.
    headline: bool = False  # Goes on the chart.

    @property
    def best_peer(self):
        best = max if higher_is_better(self.unit) else min
        return best(self.peers, key=self.peers.get, default=None)

    @property
    def ratio(self):
        """How many times better we are than the best peer; with ``at_most``, how many times more we cost."""
        if not self.peers:
            return None
        over, under = self.ours, self.peers[self.best_peer]
        if higher_is_better(self.unit) != (self.at_most is None):
            over, under = under, over
        return over / under if under else float("inf") if over else 1.0

    @property
    def met(self):
        if self.peers and self.at_most is not None:
            return self.ratio <= self.at_most
        if self.peers and self.target is not None:
            return self.ratio >= self.target
        return None


@dataclass
class Bench:
    """The settings of this run, and the ways to measure under them."""

    quick: bool
    loop: str  # "asyncio" or "uvloop".

    def size(self, full, quick):
        return quick if self.quick else full

    def run(self, coroutine):
        """Run ``coroutine`` on a new loop of this run's kind."""
        return importlib.import_module(self.loop).run(coroutine)

    def timed(self, call, *, expect=None, check=None, seconds=0.05, per=1):
        """Return a turn for `race`: the median time of ``await call()`` over ``seconds``, divided by ``per``.

        Every result goes to ``check``; without one, it must equal ``expect``.
        """

        async def turn():
            return median(await time_calls(call, self.size(seconds, 0), check=check or equal_to(expect))) / per

        return turn

    def rate(self, call, count, **options):
        """As `timed`, for a call that does ``count`` things: the turn returns things a second."""
        timed = self.timed(call, per=count, **options)

        async def turn():
            return 1 / await timed()

        return turn

    async def race(self, ours, peers, *, plain=None, rounds=7, unit="s", warm_up=True):
        """Give each turn ``rounds`` interleaved goes, and return medians for `Row`: ``(ours, peers, plain)``.

        A turn is an async function that returns one figure in ``unit``. After a warm-up, a first round picks the
        peers that have a chance; the others keep their figure from it.
        """
        own = {"aiopool": ours} | ({"aiopool, plain": plain} if plain else {})
        early = await interleave(own | peers, int(warm_up))
        figures = {}
        if len(peers) > 2 and not self.quick:
            # Each peer is judged on its better go, so that one slow spell cannot drop the real winner.
            best = max if higher_is_better(unit) else min
            figures = {name: [best(early[name] + goes)] for name, goes in (await interleave(peers, 1)).items()}
            peers = {name: peers[name] for name in _finalists(figures, unit)}
        figures |= await interleave(own | peers, self.size(rounds, 1))
        medians = {name: median(values) for name, values in figures.items()}
        return medians.pop("aiopool"), medians, medians.pop("aiopool, plain", None)


def _finalists(first_round, unit):
    costs = {name: 1 / (figure or 1e-9) if higher_is_better(unit) else figure for name, [figure] in first_round.items()}
    ranked = sorted(costs, key=costs.get)[:_FINALISTS]
    return [name for name in ranked if costs[name] <= _HOPELESS * costs[ranked[0]]]


def benchmark(fn=None, /, **cases):
    """Register an async generator of rows, once for each combination of the keywords' values."""
    if fn is None:
        return partial(benchmark, **cases)
    registry = vars(sys.modules[fn.__module__]).setdefault("BENCHMARKS", {})
    for values in itertools.product(*cases.values()):
        name = ".".join([fn.__name__, *map(str, values)])
        registry[name] = partial(fn, **dict(zip(cases, values, strict=True)))
    return fn


def load_group(group):
    """Return a group's title and its benchmarks by full name. Raises `Skip` if it needs a missing package."""
    try:
        module = importlib.import_module(f"{__package__}.{group}")
    except ModuleNotFoundError as error:
        raise Skip(f"needs {error.name}") from error
    title = module.__doc__.splitlines()[0].rstrip(".")
    return title, {f"{group}.{name}": fn for name, fn in module.BENCHMARKS.items()}
