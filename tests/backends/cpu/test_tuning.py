"""Every blocking that the tuner may choose is right, and its choice is used."""

import json

import numpy as np
import pytest
from support.comparing import difference
from support.models import floats

import ferrule
from ferrule import ops
from ferrule.compiler.options import Options
from ferrule.tooling.tuner import tune


def network():
    x = ferrule.parameter("x", np.float32, (1, 200, 19, 19))
    y = ops.conv(x, ops.constant(floats(90, 200, 3, 3) / 40), strides=2, before=1, after=1)
    return ferrule.Graph([x], {"y": y}), {"x": floats(1, 200, 19, 19)}


def test_each_candidate_is_right_and_a_stored_one_is_used(tmp_path, monkeypatch):
    graph, feeds = network()
    wanted = ferrule.compile(graph, "reference").run(feeds)["y"]
    (finding,), file = tune(graph, feeds, Options("cpu"), thorough=False, path=tmp_path / "tuning.json")
    monkeypatch.setenv("FERRULE_TUNING", str(file))
    monkeypatch.setenv("FERRULE_GUARD", "1")
    choices = set()
    for trial in range(8):
        program = ferrule.compiler.Program(ferrule.compiler.source.Source.of(graph.copy()), Options("cpu"))
        (tuning := program.compiler.device.tuning).trial = trial
        assert not difference(program.run(feeds)["y"], wanted)
        choices.add(tuning.given[finding.key])
    assert len(choices) >= 4 and finding.choice in choices
    other = max(choices - {finding.choice})
    file.write_text(json.dumps({"format": 1, "devices": {tuning.device: {finding.key: other}}}))
    assert ferrule.compile(graph).compiler.device.tuning.given == {finding.key: other}


def test_half_precision_says_when_it_changes_nothing(monkeypatch):
    monkeypatch.setenv("FERRULE_TARGET", "generic")
    with pytest.warns(UserWarning, match="changes nothing"):
        ferrule.compile(network()[0], precision="half")
