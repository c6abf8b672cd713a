"""Platform calls. Each Linux-only call stands beside what other systems get instead."""

from .cpus import *  # noqa: F403
from .descriptors import *  # noqa: F403
from .memory import *  # noqa: F403
from .processes import *  # noqa: F403
from .system import LINUX as LINUX
from .system import POSIX as POSIX
from .system import soft_limit as soft_limit
