"""Total the sales in a folder of gzipped CSV files by region, and report the files that are corrupt.

python examples/etl.py [FOLDER]

Each ``*.csv.gz`` has the columns ``region`` and ``cents``. Without a folder, it makes sample files.
"""

import argparse
import csv
import gzip
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiopool


def summarize(path):
    totals = Counter()
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            totals[row["region"]] += int(row["cents"])
    return totals


async def load(folder):
    """Return the totals of the good files, and the error of each bad one. A bad file adds nothing."""
    paths = sorted(folder.glob("*.csv.gz"))
    totals, errors = Counter(), {}
    options = {"ordered": False, "with_index": True, "return_exceptions": True, "progress": sys.stderr.isatty()}
    # A file that hangs its parser, or crashes it, is one more error.
    async with aiopool.map(summarize, paths, backend="process", timeout=60, **options) as results:
        async for index, result in results:
            if isinstance(result, Exception):
                errors[paths[index].name] = result
            else:
                totals.update(result)
    return totals, errors


def make_samples(folder):
    rng = random.Random(0)
    for number in range(200):
        rows = [f"{rng.choice(['east', 'north', 'south', 'west'])},{rng.randrange(10_000)}\n" for _ in range(500)]
        text = "".join(["region,cents\n", *rows]).encode()
        packed = gzip.compress(text)
        corrupt = {17: packed[:-100], 88: text, 143: gzip.compress(text + b"west,n/a\n")}
        (folder / f"sales-{number:03}.csv.gz").write_bytes(corrupt.get(number, packed))


def report(folder):
    totals, errors = aiopool.run(load(folder))
    for region, cents in sorted(totals.items()):
        print(f"{region}: {cents / 100:,.2f}")
    for name, error in sorted(errors.items()):
        print(f"skipped {name}: {type(error).__name__}: {error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    given = parser.parse_args().folder
    if given is None:
        with tempfile.TemporaryDirectory() as samples:
            make_samples(Path(samples))
            report(Path(samples))
    elif any(given.glob("*.csv.gz")):
        report(given)
    else:
        parser.error(f"{given} has no *.csv.gz files")
