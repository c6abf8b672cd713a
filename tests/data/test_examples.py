import gzip
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments, status=0):
    command = [sys.executable, "-W", "error", EXAMPLES / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == status, done.stderr
    assert bool(done.stderr) == bool(status), done.stderr
    return done.stdout or done.stderr


def test_monte_carlo_depends_on_its_seed_alone():
    alone = run("monte_carlo.py", "--paths=50001", "--workers=1")
    assert run("monte_carlo.py", "--paths=50001", "--workers=3", "--backend=process") == alone
    assert run("monte_carlo.py", "--paths=50001", "--seed=1") != alone
    _, price, _, error = alone.split()
    # In closed form, the option on the geometric mean is worth 5.64. The arithmetic mean adds about 0.2.
    assert float(price) == pytest.approx(5.85, abs=4 * float(error))
    assert float(error) < 0.05


def test_etl_totals_the_good_files_and_names_the_others(tmp_path):
    good = gzip.compress(b"region,cents\neast,150\nwest,1\n")
    for number in range(60):
        (tmp_path / f"{number}.csv.gz").write_bytes(good)
    (tmp_path / "cut.csv.gz").write_bytes(good[:-12])
    (tmp_path / "text.csv.gz").write_bytes(gzip.compress(b"region,cents\neast,7\neast,seven\n"))
    lines = run("etl.py", tmp_path).splitlines()
    assert lines[:2] == ["east: 90.00", "west: 0.60"]
    assert [line.split()[1:3] for line in lines[2:]] == [["cut.csv.gz:", "EOFError:"], ["text.csv.gz:", "ValueError:"]]


def test_etl_makes_its_own_samples():
    assert run("etl.py").count("skipped sales-") == 3


def test_etl_refuses_a_folder_without_files(tmp_path):
    assert "has no *.csv.gz files" in run("etl.py", tmp_path / "missing", status=2)
