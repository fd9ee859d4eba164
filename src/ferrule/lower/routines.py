"""Routines: ops and kernels whose code is a script (`codegen/script.py`). They may have several results."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ferrule.ir import Node, Op, Output, TensorType
from ferrule.lower.formula import ErrorSite, Formula
from ferrule.lower.lowering import Lowering
from ferrule.lower.steps import InPlaceKernel, Store
from ferrule.lower.views import View, temporary

Settings = tuple[tuple[str, Hashable], ...]


@dataclass(frozen=True)
class RoutineKernel(InPlaceKernel):
    """`script(*operands, *results, **settings)`, where the results are the store's view and then `others`."""

    label = "Routine"

    script: Any
    operands: tuple[Formula, ...]
    others: tuple[View, ...]
    settings: Settings
    site: ErrorSite | None

    @property
    def description(self) -> str:
        return f"{self.label} {self.script.function.__name__}"

    @property
    def written(self) -> tuple[View, ...]:
        return self.store.view, *self.others


def emit_routine(
    lowering: Lowering,
    script: Any,
    operands: Sequence[Formula],
    results: Sequence[View],
    site: ErrorSite | None = None,
    **settings: Hashable,
) -> None:
    """An operand is computed anew wherever the script reads it."""
    first, *others = results
    lowering.emit(RoutineKernel(Store.plain(first), script, (*operands,), (*others,), (*settings.items(),), site))


@dataclass(frozen=True)
class Routine(Op):
    """What a device puts in the place of a host op. No file stores it.

    `types` gives the types of the results from those of the inputs. `failure` is the message for the script's
    assertions.
    """

    script: Any
    types: Callable[..., tuple[TensorType, ...]] = field(repr=False)
    settings: Settings = ()
    failure: str = ""
    # It has no NumPy meaning, so passes must leave it alone.
    pure: ClassVar[bool] = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types(*inputs)


def routine(
    script: Any,
    types: Callable[..., tuple[TensorType, ...]],
    inputs: Sequence[Output],
    failure: str = "",
    **settings: Hashable,
) -> list[Output]:
    return Node(Routine(script, types, (*settings.items(),), failure), inputs).outputs


def lower_routine(lowering: Lowering, node: Node) -> list[Formula | None]:
    op, formulas = node.op, [lowering.formulas[source] for source in node.sources]
    assert isinstance(op, Routine)
    operands = [Formula.of(lowering.stored(x, range(len(x.shape)))) if len(x.terms) > 1 else x for x in formulas]
    results = [temporary(value.dtype, value.shape) for value in node.outputs]
    site = ErrorSite(f"{node.origins[0] if node.origins else node}: {op.failure}") if op.failure else None
    emit_routine(lowering, op.script, operands, results, site, **dict(op.settings))
    return list(map(Formula.of, results))
