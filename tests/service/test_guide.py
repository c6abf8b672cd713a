import re

import pytest

from ..support import run_script
from .servers import ROOT


def test_the_guides_own_tests_pass_under_pytest_asyncio(tmp_path):
    pytest.importorskip("fastapi")
    pytest.importorskip("httpx")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "fastapi.md").read_text(), re.DOTALL)
    [tests] = [block for block in blocks if "pytest_asyncio" in block]
    (tmp_path / "test_app.py").write_text(tests)
    (tmp_path / "pytest.ini").write_text("[pytest]\nasyncio_default_fixture_loop_scope = function\n")
    assert "2 passed" in run_script(tmp_path, "import pytest; raise SystemExit(pytest.main(['test_app.py']))")
