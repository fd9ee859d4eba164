"""What happens to whole processes: threads, forks, signals, limits and the cache folder. See scenarios.py."""

import os
import sys

import pytest
from support.dense_service import DENSE
from support.paths import TESTS
from support.processes import finish, python, start_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these use fork, /proc and resource limits")


def start(name, **environment):
    # NumPy's own workers would be taken for ours, and do not all survive a fork.
    return start_python(TESTS / "runtime" / "scenarios.py", name, OPENBLAS_NUM_THREADS=1, **environment)


def assert_done(process):
    output, errors = finish(process)
    assert output == "done\n" and "Traceback" not in errors, errors


@pytest.mark.parametrize(
    "name",
    [
        "many_threads",
        "fork",
        "fork_while_others_run",
        "forked_workers_share_weights",
        "callers_divide_the_workers",
        "sent_to_another_process",
        "idle",
        "one_thread_starts_no_worker",
        "fork_during_a_run_with_state",
        "code_far_from_other_code",
        "interrupted_start",
        "interrupted_loop",
        "interrupted_requests",
        "exit_while_others_run",
        "exit_while_others_compile",
        "compile_after_the_main_thread",
        "sessions_come_and_go",
        "absurd_allocations",
    ],
)
def test_scenario(name, tmp_path):
    """On an empty cache, since kernels that an earlier test left would spare a scenario the compiler."""
    assert_done(start(name, FERRULE_CACHE_DIR=tmp_path))


def cached_files(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    assert files, "nothing was cached, so this would prove nothing"
    return files


def test_processes_fill_one_cache_at_once(tmp_path):
    for process in [start("one_request", FERRULE_CACHE_DIR=tmp_path / "new" / "cache") for _ in range(3)]:
        assert_done(process)
    before = [(path, path.stat().st_ino) for path in cached_files(tmp_path)]
    assert_done(start("one_request", FERRULE_CACHE_DIR=tmp_path / "new" / "cache"))
    assert [(path, path.stat().st_ino) for path in cached_files(tmp_path)] == before, "a warm start compiled again"


def test_a_damaged_cache_is_never_run(tmp_path):
    assert_done(start("one_request", FERRULE_CACHE_DIR=tmp_path))
    whole = {path: path.read_bytes() for path in cached_files(tmp_path)}
    for damage in (
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:200] + bytes(byte ^ 0x55 for byte in content[200:400]) + content[400:],
    ):
        for path, content in whole.items():
            path.write_bytes(damage(content))
        assert_done(start("one_request", FERRULE_CACHE_DIR=tmp_path))
    for path in whole:
        path.unlink()
        path.mkdir()
    assert_done(start("one_request", FERRULE_CACHE_DIR=tmp_path))


def test_a_cache_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert_done(start("one_request", FERRULE_CACHE_DIR=tmp_path / "file" / "cache"))


def test_a_cache_that_was_filled_elsewhere_serves_without_a_write_or_a_compiler(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(DENSE)
    output, _ = python("-m", "ferrule", "warm", path, FERRULE_CACHE_DIR=tmp_path / "built")
    assert "has the code" in output
    (tmp_path / "built").rename(tmp_path / "moved")
    script = """import os, sys, numpy
from ferrule import ort
def refuse(event, details):
    if event in ("os.utime", "os.mkdir") or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
        raise PermissionError
sys.addaudithook(refuse)
session = ort.InferenceSession(sys.argv[1], ort.SessionOptions(intra_op_num_threads=5))
session.run(None, {"x": numpy.ones((300, session.get_inputs()[0].shape[1]), "f")})
print(session.get_statistics()["compilations"], *{"llvmlite", "onnx", "ferrule.ir"} & set(sys.modules))"""
    assert python("-c", script, path, FERRULE_CACHE_DIR=tmp_path / "moved")[0].split() == ["0"]
    assert "was not kept" in python("-m", "ferrule", "warm", path, status=2, FERRULE_CACHE_MB=0)[1]


def test_a_read_only_cache_folder(tmp_path):
    tmp_path.chmod(0o555)
    # Permissions do not bind root, but nobody can create a file in /proc.
    assert_done(start("one_request", FERRULE_CACHE_DIR="/proc/self" if os.geteuid() == 0 else tmp_path))
    assert not list(tmp_path.iterdir())
