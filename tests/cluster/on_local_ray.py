"""Who starts Ray, and who stops it."""

import asyncio

import pytest

import aiopool

pytestmark = [pytest.mark.leaves_resources, pytest.mark.usefixtures("isolated")]


def square_all(executor):
    async def main():
        async with aiopool.Pool(executor=executor, backend="executor") as pool:
            return pool.num_workers(), await pool.map(lambda item: item * item, range(4))

    return asyncio.run(main())


def test_it_starts_a_local_ray_which_outlives_pools_and_ends_with_the_executor():
    import ray

    with aiopool.ray.RayExecutor() as executor:
        for _ in range(2):
            assert square_all(executor) == (ray.cluster_resources()["CPU"], [0, 1, 4, 9])
    assert not ray.is_initialized()


def test_it_joins_an_initialised_ray_and_leaves_it_running():
    import ray

    with ray.init(num_cpus=3, include_dashboard=False):
        with aiopool.ray.RayExecutor() as executor:
            assert square_all(executor) == (3, [0, 1, 4, 9])
        assert ray.is_initialized()
        orphan = aiopool.ray.RayExecutor()
    with pytest.raises(RuntimeError, match="Ray has been shut down"):
        orphan.submit(abs, 1)
    assert not ray.is_initialized()


def test_an_address_must_be_a_string():
    with pytest.raises(TypeError, match="address"):
        aiopool.ray.RayExecutor(6379)
