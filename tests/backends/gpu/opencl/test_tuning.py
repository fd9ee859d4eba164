"""The tuner, its candidates and its file."""

import json

import numpy as np
import pytest
from onnx import parser
from support.models import floats
from support.opencl import NEEDS_OPENCL, assert_agrees, every_template, sample
from typer.testing import CliRunner

import ferrule
from ferrule import ops
from ferrule.backends.tuning import read_results
from ferrule.cli.tune import commands
from ferrule.errors import UnsupportedError

pytestmark = NEEDS_OPENCL
MODEL = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[9, 20] a, float[20, 64] b) => (float[9, 64] y) { y = MatMul(a, b) }""").SerializeToString()
FEEDS = {"a": floats(9, 20), "b": floats(20, 64)}
KEY = "Product float32,float32 1x9x20x64"
# As the first release wrote it.
FORMAT_1 = '{"devices": {"Mali-G78, 14 units, ARM Platform 3.0": {"Map float32 8x?": [64]}}, "format": 1}'


def test_every_candidate_is_right(kernels):
    x = ferrule.parameter("x", np.float32, [2, 5, 9, 9])
    y = ops.conv(x, ops.constant(floats(70, 5, 3, 3)), before=1, after=1)
    graph, feeds = ferrule.Graph([x], {"y": ops.normalize(y, 1)}), {"x": floats(2, 5, 9, 9)}

    def candidates_in_trial(trial):
        program = ferrule.compile(graph, "opencl")
        program.accelerator.tuning.trial = trial
        assert_agrees(graph, feeds, program)
        return program.accelerator.tuning.most_candidates

    for trial in sample(range(1, candidates_in_trial(0)), 3):
        candidates_in_trial(trial)


def test_results_are_saved_beside_others_and_then_used(tmp_path, monkeypatch):
    (model := tmp_path / "model.onnx").write_bytes(MODEL)
    (file := tmp_path / "tuning.json").write_text(FORMAT_1)
    done = CliRunner().invoke(commands.app, ["tune", str(model), "-o", str(file)])
    assert done.exit_code == 0, done.output
    results = read_results(file)
    assert results.pop("Mali-G78, 14 units, ARM Platform 3.0") == {"Map float32 8x?": (64,)}
    ((device, found),) = results.items()
    assert KEY in found

    monkeypatch.setenv("FERRULE_TUNING", str(file))
    monkeypatch.setenv("FERRULE_OPENCL_KERNELS", "gpu")
    for tile, is_used in [((2, 2, 2, 2, 4), True), ((3, 0, 9999, 1, 1), False)]:
        file.write_text(json.dumps({"format": 1, "devices": {device: {KEY: tile}}}))
        program = ferrule.compile(ferrule.load(MODEL), "opencl")
        assert_agrees(ferrule.load(MODEL), FEEDS, program)
        assert (program.accelerator.tuning.given[KEY] == tile) == is_used


@pytest.mark.parametrize(
    "text",
    ["", "[]", FORMAT_1[:40], FORMAT_1.replace("[64]", '["64"]'), FORMAT_1.replace(": 1}", ": 2}"), "[" * 99999],
    ids=lambda text: text[-12:],
)
def test_a_damaged_file_is_refused_if_named_and_ignored_in_the_cache(text, tmp_path, monkeypatch):
    (file := tmp_path / "tuning.json").write_text(text)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    assert ferrule.compile(ferrule.load(MODEL), "opencl").accelerator.tuning.chosen == {}
    monkeypatch.setenv("FERRULE_TUNING", str(file))
    with pytest.raises(UnsupportedError, match="ferrule tune"):
        ferrule.compile(ferrule.load(MODEL), "opencl")


def test_a_file_of_the_first_release_keeps_its_effect(tmp_path, monkeypatch):
    """These are the keys that it wrote for this graph, each with a choice that is not the default."""
    groups = [
        "BlockedAttention float32 2x19x5",
        "Map float32 19x37",
        "Merging float32 19x37",
        "Ranking int64 2x19x6",
        "Reduction float32 3x2x19",
        "RowWise float32 3x37",
        "RunningTotal float32 2x19x6",
        "Window float32 1x6x5x18",
    ]
    tiles = ["Convolution float32,float32 1x30x27x18", "Product float32,float32 1x19x37x9"]
    stored = dict.fromkeys(groups, (32,)) | dict.fromkeys(tiles, (2, 2, 4, 4, 8))
    graph, feeds = every_template()
    monkeypatch.setenv("FERRULE_OPENCL_KERNELS", "gpu")
    device = ferrule.compile(graph, "opencl").accelerator.driver.name
    (file := tmp_path / "tuning.json").write_text(json.dumps({"format": 1, "devices": {device: stored}}))
    monkeypatch.setenv("FERRULE_TUNING", str(file))
    program = ferrule.compile(graph, "opencl")
    assert_agrees(graph, feeds, program)
    assert {key: program.accelerator.tuning.given.get(key) for key in stored} == stored
