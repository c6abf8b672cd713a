"""Every ```python block of the README and the manual is a program that works."""

import re
from pathlib import Path

import pytest

from .support import run_script

ROOT = Path(__file__).parent.parent
EXTRAS = "fastapi", "httpx", "prometheus_client", "pandas", "matplotlib", "joblib"


def blocks():
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        text = page.read_text()
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            yield pytest.param(block[1], id=f"{page.name}:{text.count(chr(10), 0, block.start()) + 1}")


@pytest.mark.parametrize("source", list(blocks()))
def test_block_runs(source, tmp_path):
    for extra in EXTRAS:
        if re.search(rf"^(from|import) (aiopool\.)?{extra.removesuffix('_client')}", source, re.MULTILINE):
            pytest.importorskip(extra)
    run_script(tmp_path, source)


def test_quickstart_runs_both_kinds_of_work(tmp_path):
    printed = run_script(tmp_path, (ROOT / "examples/quickstart.py").read_text())
    assert printed.count("parallel_for") == 2
