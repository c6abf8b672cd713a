"""Programs that use scipy."""

import numpy as np
from scipy import interpolate, ndimage, optimize, sparse, stats

from tests.differential.runner import main
from tests.differential.table import Blocks, Items, program

NORMAL = stats.norm(1, 2)


class Ramp(stats.rv_continuous):
    def _cdf(self, x):
        return x * x


@program
def sparse_formats():
    dense = np.triu(np.arange(16.0).reshape(4, 4))
    kinds = sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.dok_array
    return Items(lambda matrix: (matrix, matrix @ np.ones(4)), [kind(dense) for kind in kinds])


@program
def sparse_lists_whose_product_asks_for_a_writable_buffer():
    return Items(lambda matrix: matrix @ np.ones(3), [sparse.lil_array(np.eye(3))], refused_in_ranges="aiopool.share")


@program
def frozen_distribution():
    return Items(lambda seed: (NORMAL.cdf(seed), NORMAL.rvs(2, random_state=seed)))


@program
def distribution_of_the_programs_own():
    return Items(Ramp(a=0, b=1).cdf, [0.25, 0.5])


@program
def draws_from_a_common_distribution():
    seeded = stats.norm()
    seeded.random_state = np.random.default_rng(0)
    return Items(lambda _: seeded.rvs(2).shape, refused="aiopool.rng()")


@program
def result_objects():
    spline = interpolate.CubicSpline([0, 1, 2, 3], [3, 1, 0, 2])

    def fit(n):
        return optimize.minimize_scalar(spline, bounds=(0, 3)), stats.linregress([0, 1, 2], [n, 3, 7])

    return Items(fit, [0, 1], then=lambda pair: (pair, pair[1].intercept_stderr))


@program
def filter_with_a_halo():
    image = np.random.default_rng(0).random((40, 8))
    return Blocks(lambda a: ndimage.gaussian_filter(a, 1, radius=3), [image], {"halo": 3, "block_size": 9})


if __name__ == "__main__":
    main()
