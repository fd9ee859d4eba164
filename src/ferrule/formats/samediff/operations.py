"""One ND4J op as graph nodes: now if its entry can decide, else when the model is compiled."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from ferrule import ops
from ferrule.errors import FerruleError, LimitError, ModelError, RunError, ShapeError
from ferrule.formats.samediff import entries as entries
from ferrule.formats.samediff.entries.registry import ENTRIES, stated_type
from ferrule.formats.samediff.entries.tensor_arrays import GIVE_FLOWS
from ferrule.formats.samediff.naming import CUSTOM, JAVA_NAMES, name_hash, numbered_ops
from ferrule.formats.samediff.records import Arguments, FlatNode
from ferrule.ir import Node, OpaqueType, Output, TensorType, Type, Undecided
from ferrule.ir.types import BOOL, STRING
from ferrule.ops.known import UnknownValue
from ferrule.ops.opaque import Deferred

# What the file says of these ops' result types is not a conversion to make.
_UNCONVERTED = frozenset({"identity", "identity_n", "loop_cond", *GIVE_FLOWS})


@cache
def _by_hash() -> dict[int, str]:
    return {name_hash(name): name for name in ENTRIES} | {name_hash(java): name for name, java in JAVA_NAMES.items()}


def op_name_of(node: FlatNode, is_legacy: bool) -> str | None:
    """The entry or the kind of control flow that a node asks for, if there is one."""
    if node.op_type == CUSTOM[is_legacy]:
        return _by_hash().get(node.op_number)
    return numbered_ops(is_legacy).get((node.op_type, node.op_number))


def build_operation(name: str, settings: tuple[Any, ...], *inputs: Output) -> list[Output]:
    """`settings` holds the fields of `Arguments`. Saved graphs refer to this function by name."""
    try:
        arguments = Arguments(*settings)
        built = ENTRIES[name](arguments, *inputs)
        results = [built] if isinstance(built, Output) else list(built)
        if len(results) < len(arguments.types):
            raise ModelError(f"{len(arguments.types)} outputs are asked of it, but it gives {len(results)}")
        return [_converted(name, arguments, index, results[index]) for index in range(len(arguments.types))]
    except (Undecided, FerruleError):
        raise
    except MemoryError as error:
        raise LimitError(f"it needs more memory than there is: {error}") from None
    except Exception as error:  # Entries trust ND4J's conventions, and a damaged file does not keep to them.
        found = ", ".join(str(value.type) for value in inputs)
        raise ModelError(f"it cannot be built from its arguments and its inputs ({found}): {error}") from error


def _converted(name: str, arguments: Arguments, index: int, value: Output) -> Output:
    stated = stated_type(arguments, index)
    if name in _UNCONVERTED or stated is None or value.type.dtype in (stated, STRING):
        return value
    return ops.cast(value, stated)


def now_or_later(name: str, arguments: Arguments, inputs: Sequence[Output], in_region: bool) -> list[Output]:
    """A region may never run, so a fault in one is put off until it does."""
    build = partial(build_operation, name, tuple(arguments))
    deciding: tuple[int, ...] = ()
    try:
        return build(*inputs)
    except UnknownValue as question:
        deciding = tuple(index for index, value in enumerate(inputs) if value == question.value)
    except Undecided:
        pass
    except (ShapeError, RunError, LimitError):
        if not in_region:
            raise
    types: list[Type] = [OpaqueType("tensor", stated_type(arguments, index)) for index in range(len(arguments.types))]
    types = [TensorType(BOOL, ())] if name == "loop_cond" else types
    return Node(Deferred(tuple(types), name, build, deciding), inputs).outputs


def deferred_operation(node: Node) -> tuple[str, Arguments] | None:
    """The op and arguments of a node that `now_or_later` put off."""
    expand = node.op.expand if isinstance(node.op, Deferred) else None
    if isinstance(expand, partial) and expand.func is build_operation:
        return expand.args[0], Arguments(*expand.args[1])
    return None
