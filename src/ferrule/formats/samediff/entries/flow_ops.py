"""Small ops that go with control flow."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from ferrule import ops
from ferrule.errors import RunError
from ferrule.formats.samediff.entries.registry import nd4j_op
from ferrule.formats.samediff.records import Arguments
from ferrule.ir import Array, Output
from ferrule.ir.types import BOOL
from ferrule.ops.builders.arguments import scalar

# Their outputs are dummies, which only order other nodes. The importer checks assertions, read or not.
WITHOUT_RESULT = ("noop", "Assert")


@nd4j_op(*WITHOUT_RESULT)
def nothing(arguments: Arguments, *inputs: Output) -> Output:
    return ops.constant(True)


@nd4j_op("loop_cond")
def predicate(arguments: Arguments, value: Output) -> Output:
    """Also what a switch makes of its second input, which is a float in legacy files."""
    return ops.cast(scalar(value, "a predicate"), BOOL)


def check_assertion(name: str, condition: Array) -> tuple[Array]:
    """Saved graphs refer to this function by name."""
    if not np.all(condition):
        raise RunError(f'the condition "{name}" is false; check the inputs against what the model asserts of them')
    return (np.array(True),)


def refuse_merge(*values: Any) -> NoReturn:
    """Saved graphs refer to this function by name."""
    raise RunError(
        "both of its inputs are live, so the file does not say which to take; "
        "files from before October 2019 lack the control dependencies that decide it, so save the graph again"
    )
