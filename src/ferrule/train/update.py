"""The graph of a training step: forward, backward, sums over ranks and batches, clipping and update."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule import autodiff, ops
from ferrule.autodiff.linear import self_adjoint
from ferrule.autodiff.recompute import recompute_activations
from ferrule.errors import GraphError
from ferrule.ir import Graph, Output, parameter
from ferrule.ir.node import ancestors
from ferrule.ir.sizes import product
from ferrule.nn.variables import Variable
from ferrule.passes import swish
from ferrule.passes.pipeline import recognize
from ferrule.rewrite import rewrite
from ferrule.train.objective import Objective
from ferrule.train.optimizers import Optimizer
from ferrule.train.ranks import Ranks

NUMBERS, SHARES, PRESENT, GROUP = "step.numbers", "step.shares", "step.present", "step.group"


def label_of(value: Any) -> str:
    return value.op.label


class RankSum:
    """Sums over all ranks inside a graph. The input `present` is 0 on a rank that has no samples, and else 1."""

    def __init__(self, team: Ranks) -> None:
        self.team, self.present = team, parameter(PRESENT, np.float32, ())

    def __call__(self, value: Output) -> Output:
        return self._total(value * ops.cast(self.present, value.dtype))

    def _total(self, value: Output) -> Output:
        return self_adjoint("SumOverRanks", self.team.total, value)

    def together(self, groups: list[list[Output]]) -> list[list[Output]]:
        """In one message for each element type."""
        everything, parts = [value for group in groups for value in group], {}
        for dtype in dict.fromkeys(value.dtype for value in everything):
            values = [value for value in everything if value.dtype == dtype]
            total = self._total(ops.concat([ops.reshape(value, [-1]) for value in values]))
            parts[dtype] = iter(ops.split(total, 0, [math.prod(value.static_shape) for value in values]))
        return [[ops.reshape(next(parts[value.dtype]), value.shape) for value in group] for group in groups]


@dataclass(frozen=True)
class RowUpdate:
    """Outputs that say which rows of some tables to overwrite: where `changes`, row `places[i]` gets "new LABEL"[i]."""

    places: str
    changes: str
    labels: list[str]


class Update:
    """`state` links the inputs that the program keeps to its outputs. The tables of `row_updates` stay with the caller.

    `slots` has the label of each of the optimizer's arrays, by its name in checkpoints. If it `accumulates`, the input
    `GROUP` has the batch's share of the gradients so far, and whether to apply them.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        names: Mapping[Variable, str],
        ranks: RankSum | None,
        accumulates: bool,
        writes_rows: bool,
    ) -> None:
        trace = objective.trace
        learnt = [variable for variable in trace.values if variable.trainable]
        if not learnt:
            raise GraphError("the model uses no variable that can train; give it a layer that is not frozen")
        self.slots: dict[str, str] = {}
        self.row_updates: list[RowUpdate] = []
        self._names, self._new, self._outputs = names, dict[Output, Output](), dict[str, Output]()
        self._inputs = [*objective.inputs, *trace.values.values(), trace.key, *([ranks.present] if ranks else [])]
        report, statistics = self._forward(objective)
        if ranks:
            # Each mean counts by this rank's share of its rows, so that the sum is the mean of the whole batch.
            shares = self._input(SHARES, objective.dtype, [len(report) + 1])
            report = [value * ops.cast(shares[index], value.dtype) for index, value in enumerate(report)]
            statistics = [value * ops.cast(shares[-1], value.dtype) for value in statistics]
        loss = _loss_in(report, objective.names)
        first_uses = {x: turn for turn, node in reversed(list(enumerate(ancestors([loss.node])))) for x in node.sources}
        learnt.sort(key=lambda variable: first_uses.get(trace.values[variable], 0))
        weights = [trace.values[variable] for variable in learnt]
        by_rows = writes_rows and not ranks and not accumulates
        lookups = [_lookups(trace.values[each], loss) if each.sparse and by_rows else [] for each in learnt]
        gradients, places = _gradients(loss, weights, lookups)
        recompute_activations(report, gradients)
        if ranks:
            report, statistics, gradients = ranks.together([report, statistics, gradients])

        applies = finite = ops.less(abs(_loss_in(report, objective.names)), math.inf)
        for variable, value in zip(trace.updates, statistics, strict=True):
            self._new[trace.values[variable]] = ops.where(finite, value, trace.values[variable])
        if accumulates:
            group = self._input(GROUP, np.float32, [2])
            applies = finite & ops.greater(group[1], 0)
            gradients = [self._mean(*pair, group[0], finite) for pair in zip(learnt, gradients, strict=True)]
        numbers = self._input(NUMBERS, np.float32, [len(optimizer.numbers(0.0, 1))])
        self._numbers = [numbers[index] for index in range(numbers.static_shape[0])]
        rows = [weight if at is None else ops.take(weight, at) for weight, at in zip(weights, places, strict=True)]
        changes = [_has_gradient(g) if each.sparse else None for each, g in zip(learnt, gradients, strict=True)]
        prepared = optimizer.prepared(rows, gradients)
        for variable, weight, gradient, at, changed in zip(learnt, weights, prepared, places, changes, strict=True):
            self._apply(optimizer, variable, weight, gradient, at, applies if changed is None else applies & changed)

        first = {"report": objective.joined(report)}
        if optimizer.slots() and optimizer.clip_norm is None and not ranks:
            # Asking for a corner of each gradient orders the plan. The last layer's come first, so its activations are
            # freed soonest; and all updates come at the end, where each is fused into one pass.
            corners = [g[(slice(1),) * g.rank] for g, at in zip(gradients, places, strict=True) if at is None]
            first["corners"] = ops.constant(0, np.float32) + sum(ops.reduce_sum(each) for each in reversed(corners))
        self.state = {label_of(old): f"new {label_of(old)}" for old in self._new}
        new = {f"new {label_of(old)}": value for old, value in reversed(self._new.items())}
        self.graph = Graph(self._inputs, first | new | self._outputs)
        self.tables = [label for update in self.row_updates for label in update.labels]

    def _input(self, label: str, dtype: Any, shape: Sequence[int]) -> Output:
        self._inputs.append(parameter(label, dtype, shape))
        return self._inputs[-1]

    def _slot(self, kind: str, variable: Variable) -> Output:
        label = self.slots[f"{kind}/{self._names[variable]}"] = f"slot {len(self.slots)}"
        return self._input(label, np.float32, variable.shape)

    def _forward(self, objective: Objective) -> tuple[list[Output], list[Output]]:
        """The report and the new statistics. Attention and norms are made whole first, for their own gradients."""
        values = [*objective.report, *objective.trace.updates.values()]
        graph = Graph(self._inputs, {f"value {index}": value for index, value in enumerate(values)})
        recognize(graph)
        rewrite(graph, swish.RULES)
        return graph.output_values[: len(objective.report)], graph.output_values[len(objective.report) :]

    def _mean(self, variable: Variable, gradient: Output, share: Output, finite: Output) -> Output:
        """The mean gradient of the group's batches so far. The first has a share of 1."""
        earlier = self._slot("gradient", variable)
        mean = ops.where(ops.equal(share, 1), gradient, earlier * (1 - share) + gradient * share)
        self._new[earlier] = ops.where(finite, mean, earlier)
        return self._new[earlier]

    def _apply(
        self,
        optimizer: Optimizer,
        variable: Variable,
        weight: Output,
        gradient: Output,
        at: Output | None,
        when: Output,
    ) -> None:
        """Update a weight and its slots, or only their rows `at`, and of those only the ones that `when` allows."""
        tables = [weight, *(self._slot(kind, variable) for kind in optimizer.slots())]
        old, *slots = tables if at is None else [ops.take(table, at) for table in tables]
        advanced = optimizer.advanced(gradient, slots, self._numbers[0])
        # The weight reads the guarded slots, so that each array is written once.
        slots = [ops.where(when, new, slot) for new, slot in zip(advanced, slots, strict=True)]
        values = [ops.where(when, optimizer.moved(old, gradient, slots, *self._numbers), old), *slots]
        if at is None:
            self._new |= zip(tables, values, strict=True)
            return
        update = RowUpdate(f"rows of {label_of(weight)}", f"changes of {label_of(weight)}", [*map(label_of, tables)])
        self._outputs |= {update.places: at, update.changes: ops.reshape(when, [-1])}
        self._outputs |= {f"new {label}": value for label, value in zip(update.labels, values, strict=True)}
        self.row_updates.append(update)


def _has_gradient(gradient: Output) -> Output:
    """For each row. A NaN counts."""
    return ~ops.equal(ops.reduce_max(abs(gradient), range(1, gradient.rank), keep=True), 0)


def _lookups(table: Output, loss: Output) -> list[Output]:
    """The gathers of whole rows from `table`, if the loss reads it in no other way."""
    readers = [node for node in ancestors([loss.node]) if table in node.sources]
    are_lookups = all(node.op == ops.Gather(0) and len(node.sources) == 2 for node in readers)
    return [node.output() for node in readers] if are_lookups else []


def _gradients(
    loss: Output, weights: Sequence[Output], lookups: Sequence[Sequence[Output]]
) -> tuple[list[Output], list[Output | None]]:
    """Each weight's gradient. One that has lookups gets only some rows of it, with their numbers."""
    wanted = [value for weight, own in zip(weights, lookups, strict=True) for value in own or [weight]]
    found, gradients, places = iter(autodiff.gradients(loss, wanted)), [], list[Output | None]()
    for weight, own in zip(weights, lookups, strict=True):
        if not own:
            gradients.append(next(found))
            places.append(None)
            continue
        indices = [lookup.node.sources[1] for lookup in own]
        at = ops.concat([ops.reshape(ops.cast(each, np.int64), [product(each.shape)]) for each in indices])
        rows = ops.concat([ops.reshape(next(found), (product(each.shape), *weight.shape[1:])) for each in indices])
        # The last use of a row gets the sum of all its uses, and the others get zeros, which change nothing.
        last = ops.scatter(ops.full(weight.shape[:1], 0, np.int64), [at], ops.iota(at.shape[0]))
        gradients.append(ops.scatter(ops.full(rows.shape, 0, rows.dtype), [ops.take(last, at)], rows, "add"))
        places.append(at)
    return gradients, places


def _loss_in(report: Sequence[Output], names: Sequence[str]) -> Output:
    first, *others = (value for value, name in zip(report, names, strict=True) if name == "loss")
    return sum(others, first)
