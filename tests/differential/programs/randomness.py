"""Random generators, where they are harmless and where their copies would repeat each other."""

import copy
import functools
import random

import numpy as np

from tests.differential.runner import main
from tests.differential.table import Items, program


class Simulation:
    def __init__(self, rng):
        self.parts = {"noise": [rng]}

    def step(self, _):
        return 0 <= self.parts["noise"][0].random() < 1  # Threads draw in any order.

    def scale(self, n):
        return 2 * n


@program
def generator_seeded_in_the_job():
    return Items(lambda seed: (np.random.default_rng(seed).random(2), random.Random(seed).random()))


@program
def generator_for_each_item():
    generators = [*np.random.default_rng(0).spawn(2), np.random.RandomState(1), random.Random(2)]
    return Items(lambda rng: rng.random(), generators, refused_in_ranges="aiopool.rng()")


@program
def equal_seeds_on_purpose():
    return Items(
        lambda rng: rng.random(), [np.random.default_rng(7) for _ in range(3)], refused_in_ranges="aiopool.rng()"
    )


@program
def generator_that_comes_back():
    def advance(rng):
        rng.random()
        return rng

    generators = [random.Random(3), random.Random(4)]
    return Items(advance, generators, then=lambda rng: rng.random(), refused_in_ranges="aiopool.rng()")


@program
def generator_that_nobody_draws_from():
    return Items(Simulation(np.random.default_rng(0)).scale)


@program
def generator_copied_by_the_job():
    template = np.random.default_rng(0)
    return Items(lambda n: copy.deepcopy(template).random(n))


@program
def common_generator_deep_in_an_object():
    return Items(Simulation(np.random.default_rng(0)).step, refused="aiopool.rng()")


@program
def common_generator_as_a_default():
    common = random.Random(0)
    return Items(lambda _, rng=common: rng.random() < 1, refused="aiopool.rng()")


@program
def common_generator_behind_a_bound_method():
    draw = functools.partial(np.random.RandomState(0).uniform, 0, 1)
    return Items(lambda _: draw() < 1, refused="aiopool.rng()")


if __name__ == "__main__":
    main()
