"""A pool inside a real Jupyter kernel."""

import psutil
import pytest

from .tools import alive, wait_for

pytest.importorskip("ipykernel")
pytestmark = [pytest.mark.leaves_resources, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import KernelManager

    for variable in "IPYTHONDIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(variable, str(tmp_path))
    manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(tmp_path / "kernel.json"))
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)

    def execute(cell):
        """Return what a cell printed, followed by the name of its error."""
        shown = []

        def show(message):
            if text := message["content"].get("text") or message["content"].get("ename"):
                shown.append(text)

        client.execute_interactive(cell, output_hook=show, timeout=60, stop_on_error=False, allow_stdin=False)
        return "".join(shown)

    yield manager, execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_session(kernel):
    manager, execute = kernel
    assert execute("import os, time, aiopool\npool = aiopool.Pool(1, 1, 'process')") == ""
    for factor in 2, 3:
        assert execute(f"def scale(x):\n    print('in a worker')\n    return x * {factor}") == ""
        assert execute("print(await pool.schedule(scale, 7))") == f"in a worker\n{7 * factor}\n"
    assert execute("class Mine(Exception): pass\ndef fail(): raise Mine") == ""
    assert execute("try: await pool.schedule(fail)\nexcept Mine: print('caught')") == "caught\n"
    assert execute("await pool.schedule(fail)") == "Mine"
    assert execute("await pool.schedule(os._exit, 1)") == "WorkerDied"

    assert execute("await pool.schedule(time.sleep, 3600, timeout=0.01)") == "JobTimeout"
    assert execute("print(await pool.schedule(abs, -1))") == "1\n"

    kernel_process = psutil.Process(manager.provisioner.pid)
    family = kernel_process.children(recursive=True)
    assert len(family) >= 2
    kernel_process.kill()
    wait_for(lambda: not any(alive(member.pid) for member in family))
