"""Runs a command where it can reach no network. Ray and Dask listen on every interface and look for outside addresses.

The command gets namespaces of its own for users, network, host name and processes. So it needs no root, and whatever
it starts ends with it.
"""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile

_MARK = "AIOPOOL_OUTER_NETWORK"
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_UP = 'ip link set lo up && echo localhost > /proc/sys/kernel/hostname && "$@"'
_PREFIX = [*UNSHARE, "--user", "--map-root-user", "--uts", "sh", "-c", _SET_UP, "sh"]


def _network():
    return os.readlink("/proc/self/ns/net")


def obstacle():
    """Return why `run` cannot work here, or ``None``."""
    for tool in "unshare", "nsenter", "ip":
        if shutil.which(tool) is None:
            return f"needs the `{tool}` command, to make a network namespace"
    trial = subprocess.run([*_PREFIX, "true"], capture_output=True, text=True, check=False)
    return f"needs the right to make namespaces ({trial.stderr.strip()})" if trial.returncode else None


def inside():
    """Return whether this process was started by `run`, and has no interface but loopback."""
    moved = _MARK in os.environ and os.environ[_MARK] != _network()
    return moved and [name for _, name in socket.if_nameindex()] == ["lo"]


def run(command, **options):
    """As ``subprocess.run``, in new namespaces and with Ray's usage reporting off."""
    # Ray makes sockets under its folder, and their paths may have only 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "DASK_"))}
        environment |= {_MARK: _network(), "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "TMPDIR": folder}
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # Or Ray would keep one in the home folder.
        return subprocess.run([*_PREFIX, *command], env=environment, stdin=subprocess.DEVNULL, check=False, **options)
