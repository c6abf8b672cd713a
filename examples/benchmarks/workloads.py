"""Bodies like those of real programs. Unlike `jobs`, this module is slow to import."""

import collections
import dataclasses
import io
import json
import re
from urllib.parse import parse_qsl

import numpy as np


def stencil(start, stop, old, new):
    """One Jacobi step for some of a grid's inner rows."""
    rows = slice(start + 1, stop + 1)
    new[rows, 1:-1] = (old[start:stop, 1:-1] + old[start + 2 : stop + 2, 1:-1] + old[rows, :-2] + old[rows, 2:]) / 4


# Items that become objects.


@dataclasses.dataclass
class Person:
    id: int
    name: str
    score: float
    tags: list
    home: dict


def to_person(line):
    return Person(**json.loads(line))


def features(seed):
    return np.arange(16.0) * seed


def count_words(text):
    return collections.Counter(text.split())


# Whole jobs.

LOG_LINE = r'(?P<host>\S+) - (?P<user>\S+) \[(?P<time>.+?)\] "(?P<method>\w+) (?P<url>\S+) \S+" (?P<status>\d+) (\d+)'


def parse_line(line):
    found = re.match(LOG_LINE, line)
    record = found.groupdict()
    path, _, query = record.pop("url").partition("?")
    return record | {"path": path, "query": dict(parse_qsl(query)), "status": int(found[6]), "bytes": int(found[7])}


def thumbnail(photo):
    from PIL import Image

    with Image.open(io.BytesIO(photo)) as image:
        image.thumbnail((256, 256))
        image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def daily_margin(sales):
    margins = sales.assign(margin=(sales.price - sales.cost) * sales.units)
    return margins.groupby(["shop", "day"]).margin.agg(["sum", "median", "count"])


def price_path(seed):
    """A year of hourly returns, as each day's closing price."""
    return 100 * np.exp(np.random.default_rng(seed).normal(0, 0.004, (252, 8)).sum(axis=1).cumsum())
