"""The command line: ``python -m aiopool bench`` and ``python -m aiopool info``."""

import argparse
import json
import math
import os
import sys
import traceback
from pathlib import Path

import aiopool

from . import _target
from ._compare import DEFAULT_SECONDS, Comparison, compare
from ._info import info
from ._results import TargetError


def _count(text: str) -> int:
    if not text.replace("_", "").isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1, not {text!r}")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.split(",")]


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")
    return float(text)


def _output(text: str) -> Path:
    """Refuse now a file that could not be written after the run."""
    path = Path(text).absolute()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def _image(text: str) -> Path:
    try:
        from ._plot import FORMATS
    except ImportError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if Path(text).suffix[1:].lower() not in FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of: {', '.join(FORMATS)}")
    return _output(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m aiopool")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the CPUs, event loop, GIL and shared memory that aiopool finds")
    summary = "time your function on each backend, and recommend one"
    add = commands.add_parser("bench", help=summary, description=summary).add_argument
    add("target", metavar="module:function", help="looked for in the working directory, then on sys.path")
    add("--setup", metavar="module:make_args", help="returns the function's arguments, as a tuple")
    add("--range", type=_count, metavar="N", help="the function is a parallel_for body: fn(start, stop, *args)")
    add("--concurrency", type=_count, metavar="N", help="calls in flight (default: twice the workers; 1 with --range)")
    add("--workers", type=_counts, metavar="N,N", help="worker counts to try (default: from 1 to the CPUs)")
    add("--seconds", type=seconds, default=DEFAULT_SECONDS, metavar="S", help="time to measure (default: %(default)g)")
    add("--json", type=_output, metavar="FILE", help="write the measurements and the recommendation")
    add("--plot", type=_image, metavar="FILE", help="draw scaling and latency, as .png, .svg or .pdf")
    return parser


def _bench(options: argparse.Namespace) -> None:
    sys.path.insert(0, os.getcwd())
    # Import before the loop starts: a module may well call asyncio.run itself.
    fn = _target.load(options.target)
    setup = None if options.setup is None else _target.load(options.setup)

    async def measure() -> Comparison:
        return await compare(
            fn,
            *(() if setup is None else await _target.make_arguments(setup, options.setup)),
            total=options.range,
            concurrency=options.concurrency,
            workers=options.workers,
            seconds=options.seconds,
            progress=True,
        )

    comparison = aiopool.run(measure())
    print(comparison)
    if options.json:
        options.json.write_text(json.dumps(comparison.to_dict(), indent=2) + "\n")
    if options.plot:
        comparison.plot(options.plot)


def _users_frames(error: BaseException) -> str:
    """The traceback from where it enters the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [index for index, frame in enumerate(frames) if Path(frame.filename).parent == Path(__file__).parent]
    theirs = [frame for frame in frames[max(ours, default=-1) + 1 :] if "importlib" not in frame.filename]
    return "".join(traceback.format_list(theirs))


def main() -> int:
    """Run the command, and return the exit status."""
    options = _parser().parse_args()
    try:
        if options.command == "bench":
            _bench(options)
        else:
            print(info())
    except (TargetError, ValueError, OSError) as error:
        where = _users_frames(error.__cause__) if error.__cause__ else ""
        print(f"error: {error}\n{where}", end="", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
