"""What aiopool finds on this machine."""

import asyncio
import platform
import sysconfig
from importlib.metadata import version

import aiopool

from .._api.sizes import default_size
from .._platform import SHARED_MEMORY, has_gil, usable_cpus


async def _loop_package() -> str:
    return type(asyncio.get_running_loop()).__module__.partition(".")[0]


def _gil() -> str:
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "on (pure-Python work needs processes to run in parallel)"
    if not has_gil():
        return "off (free-threaded build: threads run pure Python in parallel)"
    return "on (free-threaded build, but PYTHON_GIL, -X gil or an extension module turned it on)"


def info() -> str:
    """Return the report.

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
