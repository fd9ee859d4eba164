"""Kernels under Oclgrind, which reports races, stray accesses, divergent barriers and misuse of the API."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.opencl import NEEDS_OPENCL
from support.paths import TESTS

pytestmark = [*NEEDS_OPENCL, pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")]
HERE = Path(__file__).parent


def simulate(folder, *arguments):
    log = folder / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--check-api", "--max-errors", "5", "--log", log]
    command += ["--max-wgsize", "64", "--local-mem-size", "8192"]  # As small as a phone's.
    command += ["--build-options", "-cl-opt-disable"]  # Its optimiser writes instructions that it cannot run.
    # Guarding gives each temporary a buffer of its own, whose ends are then checked.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path[1:]]), "FERRULE_GUARD": "1"}
    done = subprocess.run(
        [*command, sys.executable, HERE / "under_oclgrind.py", *arguments],
        env=environment,
        capture_output=True,
        text=True,
    )
    return done, log.read_text()


def test_no_fault_is_found(kernels, tmp_path):
    done, log = simulate(tmp_path)
    assert (done.returncode, log) == (0, ""), done.stderr
    # pyopencl itself asks each device about extensions that it may lack.
    assert set(re.findall(r"Function: (\w+)", done.stderr)) <= {"clGetDeviceInfo"}


def test_a_missing_barrier_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_OPENCL_KERNELS", "gpu")
    assert "data race" in simulate(tmp_path, "no-barriers")[1]
