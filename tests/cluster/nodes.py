"""A Ray cluster of two nodes, each with one CPU, a network namespace and an address of its own."""

import os
import subprocess
import sys

from examples.benchmarks.cluster_isolation import UNSHARE

HEAD, SECOND = "192.0.2.1", "192.0.2.2"  # From a block that is reserved for examples.
ADDRESS = f"{HEAD}:6379"

_START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=1", "--object-store-memory=200000000"]
_START += ["--disable-usage-stats"]
# By default, Ray takes about half a minute to give up on a node.
_IMPATIENCE = {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "3"}


def _ip(words, *prefix):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


def start():
    """Start both nodes. Killing the process that it returns ends every process of the second."""
    wait_then_run = ["sh", "-c", 'echo && read _ && exec "$@"', "sh"]
    command = [*UNSHARE, *wait_then_run, *_START, f"--address={ADDRESS}", f"--node-ip-address={SECOND}", "--block"]
    second = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    second.stdout.readline()  # Its namespace exists.
    there = "nsenter", f"--net=/proc/{second.pid}/ns/net"
    _ip(f"link add name head type veth peer name second netns {second.pid}")
    _ip(f"address add {HEAD}/24 dev head")
    _ip(f"address add {HEAD}/32 dev lo")  # The link goes with the second node, and the head must keep its address.
    _ip("link set dev head up")
    _ip(f"address add {SECOND}/24 dev second", *there)
    _ip("link set dev second up", *there)
    _ip("link set dev lo up", *there)
    head = [*_START, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false"]
    subprocess.run(head, env=os.environ | _IMPATIENCE, check=True)
    second.stdin.write(b"\n")
    second.stdin.close()
    return second


def here():
    """In a job: the address of its node."""
    import ray

    return ray.util.get_node_ip_address()
