import re
from pathlib import Path

from ..support import run_script

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_loops.py"


def test_requests_are_answered_in_the_middle_of_the_flood(tmp_path):
    output = run_script(tmp_path, EXAMPLE.read_text())
    assert output.count("50 requests") == 2
    automatic, strict = re.findall(r"workers (\[.*\]) and still had (\d+) jobs", output)
    assert (automatic[0], strict[0]) == ("[0, 1]", "[1]")
    assert min(int(automatic[1]), int(strict[1])) > 0
