"""Runs a test's code as a real ``__main__``."""

import textwrap

from ..support import run_script

_PRELUDE = """
import asyncio, functools, os, sys
import aiopool

pool = aiopool.Pool(processes=1, backend="process")
"""


def check_script(folder, source):
    """Run a program that has a one-process ``pool`` and defines ``main``, whose assertions must hold."""
    ending = "\naiopool.run(main())\nprint('finished')\n"
    assert run_script(folder, _PRELUDE + textwrap.dedent(source) + ending) == "finished\n"
