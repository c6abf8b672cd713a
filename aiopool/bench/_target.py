"""Find the user's function and arguments from their names on the command line."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from ._candidates import describe
from ._results import TargetError


def load(spec: str) -> Callable[..., Any]:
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


async def make_arguments(setup: Callable[[], Any], spec: str) -> tuple[Any, ...]:
    """Call ``setup``. A tuple is the arguments, and anything else is the only argument."""
    try:
        made = setup()
        if inspect.isawaitable(made):
            made = await made
    except (Exception, SystemExit) as error:
        raise TargetError(f"--setup {spec} raised {describe(error)}") from error
    return made if isinstance(made, tuple) else (made,)
