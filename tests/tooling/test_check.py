"""Finding the first node that differs, on devices with faults put there on purpose."""

import math

import numpy as np
import pytest
from support.models import floats, model_bytes

import ferrule
from ferrule import ops
from ferrule.backends.cpu import Cpu
from ferrule.compiler.options import Options
from ferrule.tooling.check import check, compare

FEEDS = {"x": floats(8)}


class FaultyDevice(Cpu):
    """`tanh` is doubled where `spoils` says so."""

    def __init__(self, spoils):
        super().__init__(1, half=False)
        self.spoils, self.builds = spoils, 0

    def rewrite(self, graph):
        self.builds += 1
        for node in graph.nodes():
            if getattr(node.op, "function", None) == "tanh" and self.spoils(value := node.output(), graph):
                readers, doubled = value.consumers, ops.add(value, value)
                for reader in readers:
                    reader.replace_source_output(doubled)
        super().rewrite(graph)


@pytest.fixture
def checked(monkeypatch):
    def run(nodes, spoils=lambda value, graph: True):
        device = FaultyDevice(spoils)
        monkeypatch.setattr(Options, "open_device", lambda self: device)
        graph = ferrule.load(model_bytes(f"g (float[8] x) => (float[8] y) {{ {nodes} }}"))
        return check(graph, FEEDS, Options()), device.builds

    return run


def test_a_sound_device_is_compiled_once(checked):
    report, builds = checked("a = Neg(x) y = Abs(a)")
    assert report.culprit is None and report.outputs["y"].agrees and builds == 1


@pytest.mark.parametrize("faulty", [0, 1, 37, 63])
def test_a_long_chain_is_bisected(checked, faulty):
    names = ["x", *(f"v{index}" for index in range(63)), "y"]
    report, builds = checked(
        " ".join(f"{names[i + 1]} = {'Tanh' if i == faulty else 'Neg'}({names[i]})" for i in range(64))
    )
    assert report.culprit.name == names[faulty + 1] and "Tanh" in report.culprit.node
    assert not report.culprit.is_random and builds <= 9


def test_a_right_value_downstream_does_not_clear_the_fault(checked):
    report, _ = checked("t = Tanh(x) a = Sign(t) b = Neg(a) c = Neg(b) d = Neg(c) y = Add(d, t)")
    assert report.culprit.name == "t"


def test_a_fault_that_needs_fusion_is_put_on_the_fused_node(checked):
    report, _ = checked("a = Neg(x) t = Tanh(a) b = Neg(t) y = Neg(b)", lambda t, graph: t not in graph.output_values)
    assert report.culprit.name == "b"


@pytest.mark.parametrize(
    ("result", "expected", "agrees"),
    [
        (np.float32([100, 0.05]), np.float32([100, 0]), True),
        (np.float32([100, 0.5]), np.float32([100, 0]), False),
        (np.float32([math.nan, math.inf]), np.float32([math.nan, math.inf]), True),
        (np.float32([math.nan, 1]), np.float32([1, 1]), False),
        (np.float32([1, 1]), np.float32([math.nan, 1]), False),
        (np.float32([math.inf, 2]), np.float32([math.inf, 1]), False),
        (np.float32([-math.inf]), np.float32([math.inf]), False),
        (np.float16([1.002]), np.float16([1]), True),
        (np.array(1 << 60), np.array((1 << 60) + 1), False),
        (np.float32([1]), np.float64([1]), False),
        (np.float32([[1]]), np.float32([1]), False),
        (np.float32([]), np.float32([]), True),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([np.float32([1])], [np.float32([1])] * 2, False),
        ([{1: 0.5}], [{1: 0.6}], False),
        ([{1: 0.5}], [{1: 0.5}], True),
        (None, None, True),
    ],
)
def test_what_counts_as_agreement(result, expected, agrees):
    assert compare(result, expected).agrees == agrees
