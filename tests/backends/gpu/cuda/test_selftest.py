"""`ferrule selftest` on the stand-in, which each of its processes installs as it starts."""

import os
import re

import pytest
from support.cuda.networks import small_bert, small_resnet
from typer.testing import CliRunner

from ferrule.cli.selftest import commands
from ferrule.errors import FeedError, UnsupportedError
from ferrule.tooling.selftest import cases, race, suite

START = """
import ctypes, sys, time
if "--multiprocessing-fork" in sys.argv:
    from support.cuda.stand_in import StandIn
    from ferrule.backends.gpu.cuda import bindings

    stand_in = StandIn(ctypes.PyDLL({machine!r}))
    bindings.open_library = lambda: stand_in.library
{more}
"""
FAULTS = """
    def edit(ptx):
        if "sqrt.rn" in ptx:
            ctypes.string_at(8)
        if ".f64" in ptx:
            time.sleep(600)
        return re.sub(r"sub(.rn)?.f32", r"add\\1.f32", ptx.replace("sm_80", "sm_90") if "neg.f32" in ptx else ptx)

    import re
    stand_in.edit = edit
"""


@pytest.fixture
def in_workers(machine, tmp_path, monkeypatch, request):
    def install(more=""):
        (tmp_path / "sitecustomize.py").write_text(START.format(machine=machine._name, more=more))
        folders = [tmp_path, request.config.rootpath / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))

    monkeypatch.setattr(cases, "onnx_cases", list)  # They take seconds to generate.
    return install


def selftest(folder, *arguments):
    report = folder / "report.md"
    done = CliRunner().invoke(commands.app, ["selftest", "-o", str(report), *arguments])
    return done, report.read_text() if report.exists() else None


def test_it_goes_on_after_each_kind_of_fault(in_workers, tmp_path, monkeypatch):
    def call(worker, job, seconds, call=suite.Worker.call):
        """Only the case that hangs gets little time, so that a busy machine changes nothing."""
        return call(worker, job, 1 if getattr(job.args[0], "name", "") == "add float64" else seconds)

    in_workers(FAULTS)
    monkeypatch.setattr(suite.Worker, "call", call)
    done, report = selftest(tmp_path, "--only", "^((sqrt|subtract|negative|add) float32|add float64|add uint64)$")
    assert done.exit_code == 1, done.output
    faults = dict(re.findall(r"^### (\w+) \w+: (\w+)$", report, re.MULTILINE))
    assert faults == {"sqrt": "crashed", "subtract": "wrong", "negative": "failed", "add": "hung"}
    assert "6 of 6 cases ran: 2 passed" in report and "did not finish" not in report
    for fact in ["CUDA Stand-in, CUDA 12.4", "capability 8.0", "SIGSEGV", "CUDA_ERROR_INVALID_PTX", "in edit"]:
        assert fact in report


def test_it_gives_up_on_a_device_that_is_down(in_workers, tmp_path, monkeypatch):
    in_workers("    stand_in.edit = lambda ptx: ctypes.string_at(8)")
    monkeypatch.setattr(suite, "MAX_LOST", 2)
    done, report = selftest(tmp_path, "--only", "^add int")
    assert done.exit_code == 1 and "did not finish: 2 cases on end" in report and "2 of 4 cases ran" in report


def test_a_missing_card_is_an_error_and_leaves_no_report(in_workers, tmp_path):
    in_workers('    stand_in.failing["cuInit"] = 100')
    done, report = selftest(tmp_path)
    assert isinstance(done.exception, UnsupportedError) and "sees no GPU" in str(done.exception) and report is None


@pytest.mark.parametrize("arguments", [["--only", "("], ["--device", "cpu"], ["-o", "."], ["-o", "no/such/folder.md"]])
def test_bad_options_are_refused_at_once(arguments, tmp_path):
    done, report = selftest(tmp_path, *arguments)
    assert isinstance(done.exception, FeedError | UnsupportedError) and report is None


def test_the_race_checks_each_engines_answer(in_workers, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    in_workers("    from ferrule.tooling.selftest import race\n    race.ROUNDS, race.ROUND_SECONDS = 2, 0")
    monkeypatch.setattr(race, "NETWORKS", {"bert": small_bert})
    monkeypatch.setattr(race, "installed_engines", lambda: {"ferrule": 1, "torch.compile": 0, "onnxruntime": 1})
    done, report = selftest(tmp_path, "--sample", "0")
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in report.splitlines() if "| bert" in line]
    assert done.exit_code == 0, report
    assert [(row[0], row[-1]) for row in rows] == [
        ("ferrule", "passed"),
        ("torch.compile", "skipped"),
        ("onnxruntime", "passed"),
    ]
    assert rows[0][1] == "cuda, float16" and 0 < float(rows[0][-2]) < race.MAX_ERROR


def test_a_networks_error_is_measured(stand_in, monkeypatch):
    monkeypatch.setattr(race, "ROUNDS", 1)
    monkeypatch.setattr(race, "ROUND_SECONDS", 0)
    wanted = race.expected(small_resnet)
    assert race.measure("ferrule", small_resnet, "cuda", 2 * wanted).error == pytest.approx(0.5, abs=race.MAX_ERROR)


def test_a_sample_of_our_own_cases_passes(stand_in):
    small = [case for case in cases.own_cases() if "large" not in case.name]
    assert len({case.name for case in small}) == len(small)
    outcomes = [cases.check(case, "cuda") for case in small[3::29]]
    assert [each for each in outcomes if each.verdict != "passed" or each.uses_host] == []
