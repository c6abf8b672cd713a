"""A function that names a shared array as a global gets that array or is refused."""

import functools

import numpy as np
import pytest

import aiopool

from .scripts import check_script

HEADER = "import functools, types\nimport aiopool\nA = aiopool.zeros(1)\n"
WAYS = {
    "global": "def job(): A[0] = 1",
    "view": "V = A[::-1]\ndef job(): V[0] = 1",
    "lambda": "job = lambda: A.fill(1)",
    "helper": "def helper(): A[0] = 1\ndef job(): helper()",
    "comprehension": "def job(): [A.fill(1) for _ in 'a']",
    "dict": "D = {'a': [A]}\ndef job(): D['a'][0][0] = 1",
    "long list": "L = [A] * 1000\ndef job(): L[0][0] = 1",
    "namespace": "N = types.SimpleNamespace(a=A)\ndef job(): N.a[0] = 1",
    "slot": "class S: __slots__ = 'a',\ns = S(); s.a = A\ndef job(): s.a[0] = 1",
    "default": "def job(a=A): a[0] = 1",
    "class attribute": "class C: a = A\ndef job(): C.a[0] = 1",
    "method": "class C:\n def run(self): A[0] = 1\njob = C().run",
    "inherited": "class B:\n def __call__(self): A[0] = 1\nclass C(B): pass\njob = C()",
    "global instance": "class C:\n def run(self): A[0] = 1\nc = C()\ndef job(): c.run()",
    "property": "class C:\n @property\n def a(self): return A\ndef job(): C().a[0] = 1",
    "partial": "fill = functools.partial(type(A).fill, A)\ndef job(): fill(1)",
    "cached": "@functools.cache\ndef get(): return A\ndef job(): get()[0] = 1",
    "cached job": "@functools.cache\ndef job(): A[0] = 1",
    "decorated": "def twice(f): return functools.wraps(f)(lambda: f())\n@twice\ndef job(): A[0] = 1",
    "library decorator": "import numpy\n@numpy.errstate(all='ignore')\ndef job(): A[0] = 1",
    "offloaded": "@aiopool.offload\ndef work(): A[0] = 1\njob = work.__wrapped__",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_twin_is_refused(drive, make_module, way):
    module = make_module(HEADER + WAYS[way])
    with pytest.raises(aiopool.SerializationError, match=r"names the shared array .* as an argument"):
        drive(lambda pool: pool.schedule(module.job))


async def test_a_twin_is_refused_through_another_module(processes, make_module):
    data = make_module(HEADER)
    user = make_module(
        f"""
        import {data.__name__} as data
        def by_attribute(*block): data.A[0] = 1
        def by_import(*block):
            from {data.__name__} import A
            A[0] = 1
        """
    )
    for fn in user.by_attribute, user.by_import, lambda *block: data.A.fill(1):
        for call in processes.schedule(fn), processes.parallel_for(1, fn), processes.register(fn):
            with pytest.raises(aiopool.SerializationError, match=rf"{data.__name__}\.A"):
                await call


async def test_the_check_follows_the_global_from_call_to_call(processes, make_module):
    module = make_module(HEADER + "B = None\ndef job(): return B\ndef unrelated(a): a[0] = 1")
    assert await processes.schedule(module.job) is None
    module.B = module.A
    with pytest.raises(aiopool.SerializationError, match=r"\.B"):
        await processes.schedule(module.job)
    module.B = np.zeros(4)[1:]
    assert await processes.schedule(module.job) is None
    await processes.schedule(module.unrelated, module.A)
    assert module.A[0] == 1


def test_main_gets_its_own_shared_globals_and_no_twin_of_a_modules(tmp_path):
    (tmp_path / "data.py").write_text(HEADER)
    check_script(
        tmp_path,
        """
        import data
        from data import A
        mine = aiopool.zeros(2)

        class Writer:
            on_class = mine[1:]
            def write(self):
                mine[0] += 1
                self.on_class[0] += 1
                A[0] += 1

        class Twin:
            def write(self):
                data.A[0] += 1

        async def main():
            for _ in range(2):
                await pool.schedule(Writer().write)
                for fn in Twin().write, lambda: data.A.fill(9):
                    [error] = await asyncio.gather(pool.schedule(fn), return_exceptions=True)
                    assert "names the shared array data.A" in str(error), error
            assert (mine.tolist(), A.tolist()) == ([2, 2], [2])
        """,
    )


def test_preloaded_module_may_make_shared_arrays(tmp_path):
    (tmp_path / "data.py").write_text("import aiopool\nOWN = [aiopool.zeros(n) for n in (1, 100, 10_000)]")
    check_script(
        tmp_path,
        """
        async def main():
            async with aiopool.Pool(processes=1, backend="process", preload=["data"]) as pool:
                for array in [aiopool.zeros(n) for n in (1, 100, 10_000)]:
                    await pool.schedule(array.fill, 1)
                    assert array.all()
                assert await pool.schedule(lambda: aiopool.is_shared(aiopool.zeros(1)))
        """,
    )


HIDDEN = {
    "computed name": "def find(): return globals()['a'.upper()]",
    "past any limit": "L = [0] * 10_000 + [{'a': [[[A]]]}]\ndel A\ndef find(): return L[-1]['a'][0][0][0]",
    "library object": "import queue\nQ = queue.Queue()\nQ.put(A)\ndef find(): return Q.queue[0]",
}
USES = "\ndef write(*_): find()[0] = 1\ndef read(*_): return float(find()[0])\ndef give(*_): return find()\n"


@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize("way", HIDDEN)
async def test_an_array_that_an_import_made_is_refused_however_it_is_reached(make_pool, make_module, way, preload):
    module = make_module(HEADER + HIDDEN[way] + USES + "def other(n): return find().size + n")
    pool = await make_pool("process", 1, preload=[module.__name__] * preload)
    for fn in module.write, module.read, module.give:
        for call in pool.schedule(fn), pool.map(fn, range(9)):
            with pytest.raises(aiopool.SerializationError, match=f"shared array that {module.__name__} makes"):
                await call
        assert await pool.schedule(module.other, 1) == 2


async def test_only_the_item_that_touches_such_an_array_fails(processes, make_module):
    module = make_module(HEADER + HIDDEN["computed name"] + "\ndef job(n): return find()[0] if n == 700 else n")
    results = await processes.map(module.job, range(1000), return_exceptions=True)
    assert type(results.pop(700)) is aiopool.SerializationError
    assert results == [*range(700), *range(701, 1000)]


async def test_imports_may_fill_and_read_such_an_array(make_pool, make_module):
    data = make_module(HEADER + "A[:] = 7\nN = 1")
    derived = make_module(f"import {data.__name__} as data\nTOTAL = data.A.sum()")
    pool = await make_pool("process", 1)
    assert await pool.schedule(lambda name: __import__(name).N, data.__name__) == 1
    assert await pool.schedule(lambda: derived.TOTAL) == 7


@pytest.mark.parametrize("place", ["B", "DEEP['a']['b']['c']", "Holder.array", "holder.array"])
async def test_an_array_that_is_assigned_after_the_import_is_refused(processes, make_module, place):
    module = make_module(
        f"""
        import aiopool, numpy as np
        class Holder: pass
        DEEP, holder = {{"a": {{"b": {{}}}}}}, Holder()
        {place} = np.zeros(1)
        def share():
            global B
            {place} = aiopool.zeros(1)
        def helper(): {place}[0] = 1
        def job(): helper()
        """
    )
    await processes.schedule(module.job)
    module.share()
    with pytest.raises(aiopool.SerializationError, match="names the shared array"):
        await processes.schedule(module.job)


async def test_an_array_in_a_cache_is_refused(processes, make_module):
    module = make_module(
        "import aiopool, functools\n@functools.cache\ndef get(): return aiopool.zeros(1)\ndef job(): get().fill(1)"
    )
    local = functools.cache(lambda: aiopool.zeros(1))
    for job in module.job, lambda: local().fill(1):
        job()
        with pytest.raises(aiopool.SerializationError, match=r"shared array.*as an argument"):
            await processes.schedule(job)
    local.cache_clear()
