"""Run one benchmark in this interpreter: ``python -m examples.benchmarks.child NAME LOOP quick|full [OUTPUT]``.

Several peers import the main module again in each worker, so it imports next to nothing at the top.
"""

import sys


class ScriptModel:
    """A class that lives in ``__main__``, as those of a script or a notebook do."""

    def __init__(self, weight):
        self.weight = weight

    def __eq__(self, other):
        return type(other) is type(self) and other.weight == self.weight


def main(name, loop, size, output="/dev/stdout"):
    import json
    from dataclasses import asdict

    from examples.benchmarks.harness import Bench, Skip, load_group

    bench = Bench(quick=size == "quick", loop=loop)

    async def collect():
        _, benchmarks = load_group(name.partition(".")[0])
        return [asdict(row) async for row in benchmarks[name](bench)]

    try:
        outcome = {"rows": bench.run(collect())}
    except Skip as reason:
        outcome = {"skipped": str(reason)}
    with open(output, "w") as file:
        json.dump(outcome, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
