"""A plan as text, and the faults that `verify` finds in one."""

from dataclasses import replace

import pytest
from support.models import COUNTER, model_bytes

import ferrule
from ferrule.backends.cpu import Cpu
from ferrule.compiler.inputs import specialized
from ferrule.compiler.request import Request
from ferrule.ir.sizes import knowing
from ferrule.lower import markers
from ferrule.lower.printing import plan_text, verify
from ferrule.lower.steps import Kernel


@pytest.fixture(scope="module")
def plan():
    device = Cpu(1, half=False)
    region = specialized(ferrule.load(model_bytes(COUNTER)), device, Request())
    with knowing(region.constraints):
        return device.lower(region)


def test_a_loop_is_indented(plan):
    lines = plan_text(plan).splitlines()
    (start,) = [number for number, line in enumerate(lines) if line.startswith("  Trip(")]
    assert lines[start + 1].startswith("    ") and "Pointwise" in lines[start + 1] and lines[-1].startswith("  return")
    verify(plan)


@pytest.mark.parametrize(
    ("kind", "words"),
    [(markers.Read, "has no value"), (markers.Repeat, "does not follow"), (markers.Next, "has no value|not closed")],
)
def test_a_missing_marker_is_found(plan, kind, words):
    with pytest.raises(AssertionError, match=words):
        verify(replace(plan, steps=[step for step in plan.steps if not isinstance(step.action, kind)]))


def test_a_buffer_that_nothing_fills_is_found(plan):
    last = [step for step in plan.steps if isinstance(step.action, Kernel)][-1]
    reads = [step for step in plan.steps if isinstance(step.action, markers.Read)]
    with pytest.raises(AssertionError, match="no step has filled"):
        verify(replace(plan, steps=[*reads, last]))
