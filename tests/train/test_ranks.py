import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))
SCRIPT = [sys.executable, str(Path(__file__).with_name("rank_script.py"))]
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec; pip install mpich")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def test_two_ranks_give_the_weights_of_one_with_twice_the_batch(tmp_path):
    for launcher in ([], [MPIEXEC, "-n", "2"]):
        ended = run(*launcher, *SCRIPT, tmp_path)
        assert ended.returncode == 0 and ended.stderr.count("epoch 3/3") == 2, ended.stderr
    alone, first, second = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("0 of 1", "0 of 2", "1 of 2"))
    for count in ("19", "17", "norm 19", "norm 17", "stream"):
        np.testing.assert_array_equal(first[count], second[count])
        np.testing.assert_allclose(first[count], alone[count], atol=2e-6)
    np.testing.assert_allclose(first["r2"], alone["r2"], atol=1e-3)


@pytest.mark.parametrize(
    ("failure", "rank", "message"),
    [
        ("error", "1", "ZeroDivisionError"),
        ("exit", "1", "bad data"),
        ("quiet exit", "0", "1 of the 2 MPI ranks ended"),
        ("finalize", "1", "1 of the 2 MPI ranks ended"),
    ],
)
def test_the_end_of_one_rank_ends_all(failure, rank, message, tmp_path):
    ended = run(MPIEXEC, "-n", "2", *SCRIPT, tmp_path, failure, rank)
    assert ended.returncode != 0 and message in ended.stderr
