"""The command line: ``python -m aiopool bench`` and ``python -m aiopool info``."""

import argparse
import asyncio
import importlib
import inspect
import json
import math
import os
import platform
import sys
import sysconfig
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import aiopool

from .._api.sizes import default_size
from .._platform import SHARED_MEMORY, has_gil, usable_cpus
from ._candidates import describe
from ._compare import DEFAULT_SECONDS, Comparison, compare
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


def _load(spec: str) -> Callable[..., Any]:
    """Return the callable that ``module:function`` names. ``package/module.py:Class.method`` works too."""
    path, _, qualname = spec.rpartition(":")
    module_name = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not qualname or not all(module_name.split(".")):
        raise TargetError(f"{spec!r} is not of the form module:function, with the module in the working directory")
    try:
        found: Any = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise TargetError(f"no module named {error.name!r} in the working directory or on sys.path") from None
        raise TargetError(f"importing {module_name} raised {describe(error)}") from error
    for attribute in qualname.split("."):
        if not hasattr(found, attribute):
            raise TargetError(f"{module_name} has no {qualname!r}")
        found = getattr(found, attribute)
    if not callable(found):
        raise TargetError(f"{spec} is not callable: its type is {type(found).__name__}")
    return found  # type: ignore[no-any-return]


async def _make_arguments(setup: Callable[[], Any], spec: str) -> tuple[Any, ...]:
    """Call ``setup``. A tuple is the arguments, and anything else is the only argument."""
    try:
        made = setup()
        if inspect.isawaitable(made):
            made = await made
    except (Exception, SystemExit) as error:
        raise TargetError(f"--setup {spec} raised {describe(error)}") from error
    return made if isinstance(made, tuple) else (made,)


def _bench(options: argparse.Namespace) -> None:
    sys.path.insert(0, os.getcwd())
    # Import before the loop starts: a module may well call asyncio.run itself.
    fn = _load(options.target)
    setup = None if options.setup is None else _load(options.setup)

    async def measure() -> Comparison:
        return await compare(
            fn,
            *(() if setup is None else await _make_arguments(setup, options.setup)),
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


async def _loop_package() -> str:
    return type(asyncio.get_running_loop()).__module__.partition(".")[0]


def _gil() -> str:
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "on (pure-Python work needs processes to run in parallel)"
    if not has_gil():
        return "off (free-threaded build: threads run pure Python in parallel)"
    return "on (free-threaded build, but PYTHON_GIL, -X gil or an extension module turned it on)"


def _info() -> str:
    """Return what aiopool finds on this machine.

    Raises:
        ValueError: an environment variable that sizes the pool is malformed.
    """
    loop = aiopool.run(_loop_package())
    facts = {
        "aiopool": version("aiopool"),
        "Python": f"{platform.python_implementation()} {platform.python_version()} on {platform.system()}",
        "CPUs": "{} ({})".format(*usable_cpus()),
        "threads": "{} ({})".format(*default_size("AIOPOOL_THREADS")),
        "processes": "{} ({})".format(*default_size("AIOPOOL_PROCESSES")),
        "event loop": f"{loop} {version(loop)}" if loop == "uvloop" else loop,
        "GIL": _gil(),
        "shared memory": SHARED_MEMORY,
    }
    return "\n".join(f"{name:15}{fact}" for name, fact in facts.items())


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
            print(_info())
    except (TargetError, ValueError, OSError) as error:
        where = _users_frames(error.__cause__) if error.__cause__ else ""
        print(f"error: {error}\n{where}", end="", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
