"""One compiled training step: forward, backward, clipping and update. Its program keeps the weights."""

from __future__ import annotations

import itertools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import autodiff, ops
from ferrule.compiler import Program
from ferrule.errors import FeedError, GraphError, ModelError, RunError
from ferrule.ir import Array, Graph, Output, TensorType, parameter
from ferrule.nn.module import Module, names_of, restore_variables
from ferrule.nn.ports import Feeds
from ferrule.nn.samples import normalized
from ferrule.nn.variables import Trace, Variable, read_only, tracing
from ferrule.ops.opaque import ImpureHost
from ferrule.train import checkpoints
from ferrule.train.batching import whole_number
from ferrule.train.objective import Losses, Metrics, Model, Objective
from ferrule.train.optimizers import Optimizer
from ferrule.train.ranks import ranks

# An odd number with well-mixed bits. Keys are hashed again where they are used.
_KEY_STEP = 0xD1342543DE82EF95


class DivergenceError(RunError, FloatingPointError):
    """The loss or a weight is no longer a finite number."""


def labeled_trace(**settings: Any) -> Trace:
    numbers = itertools.count()
    return Trace(label=lambda _: f"variable {next(numbers)}", **settings)


class Watched:
    """Variables that a program only reads. Each is a constant in it until somebody changes it, and then an input."""

    def __init__(self, values: Mapping[Variable, Output], changing: bool = False) -> None:
        self.changing = changing
        self.entries: list[tuple[Variable, Any]] = [(variable, value.op) for variable, value in values.items()]

    def feed(self, feeds: Feeds) -> None:
        for variable, op in self.entries:
            if (array := variable.value) is not op.default or self.changing:
                feeds[op.label] = array


class Step:
    """`step(inputs, targets)` updates the model's variables from one batch, and returns the loss from before that.

    It compiles on the first call. Under MPI every rank must call it, each with its own share of the batch.
    """

    def __init__(
        self,
        model: Model,
        loss: Losses,
        optimizer: Optimizer,
        *,
        metrics: Metrics = (),
        seed: int = 0,
        device: str = "cpu",
        threads: int | None = None,
        distributed: bool = True,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise GraphError(f"the optimizer must be one such as train.Adam(1e-3), not {optimizer!r}")
        if loss is None:
            raise GraphError("training needs a loss, such as train.mse")
        self.model, self.optimizer = model, optimizer
        # How many updates were made, and the epoch that schedules are told of.
        self.count, self.epoch = 0, 0
        self._loss, self._metrics, self._seed = loss, metrics, whole_number(seed, "seed", 0)
        self._team = ranks(distributed)
        self._options = {"device": device, "threads": self._team.threads if threads is None else threads}
        self._objective: Objective | None = None
        self._program: Program | None = None
        self._report: list[float] = []
        self._plain_form: list[Any] = []
        # A checkpoint that waits for the first call, and the variables that have their values from it already.
        self._restored: dict[str, Array] | None = None
        self._filled: set[str] = set()
        # State to feed in the next run; whether the variables must be fed too; whether the program has newer values.
        self._pending: Feeds = {}
        self._stale, self._ahead = True, False

    def __call__(self, inputs: Any, targets: Any = None) -> float:
        parts = [*_spread(inputs), *_spread(targets)]
        form = [type(inputs), type(targets), *[part.ndim if type(part) is np.ndarray else type(part) for part in parts]]
        if form != self._plain_form:  # Walking the structure would take a good part of a small step's time.
            (inputs, targets), _ = normalized((inputs, targets), "batch")
            given, parts = parts, self._built(inputs, targets).flatten(inputs, targets)
            if len(given) == len(parts) and all(
                a is b and type(a) is not list for a, b in zip(given, parts, strict=True)
            ):
                self._plain_form = form
        return self._run(parts)

    @property
    def metrics(self) -> dict[str, float]:
        """The loss and the metrics of the last batch."""
        return self._objective.summary(self._report) if self._objective and self._report else {}

    @property
    def compilations(self) -> int:
        return self._program.compilations if self._program else 0

    def _built(self, inputs: Any, targets: Any) -> Objective:
        if self._objective is None:
            if not normalized(inputs)[1]:
                raise FeedError("the first batch has no samples")
            trace = labeled_trace(training=True, seed=self._seed)
            objective = Objective(self.model, inputs, targets, self._loss, self._metrics, trace)
            _require_lasting_weights(self.model, objective)
            self._names = names_of(self.model, trace.values)
            if self._team.size > 1:
                first = self._team.from_first(lambda: [variable.value for variable in trace.values])
                for variable, array in zip(trace.values, first, strict=True):
                    if not np.array_equal(array, variable.value):
                        variable.value = array
            self._build(objective)
            self._objective = objective
        if self._restored is not None:
            self._load(self._restored)
        return self._objective

    def _build(self, objective: Objective) -> None:
        trace, optimizer = objective.trace, self.optimizer
        learnt = [variable for variable in trace.values if variable.trainable]
        if not learnt:
            raise GraphError("the model uses no variable that can train; give it a layer that is not frozen")
        entropy = np.random.SeedSequence([self._seed, self._team.rank])
        self._first_key = int(entropy.generate_state(1, np.uint64)[0])
        self._key, self._numbers = np.zeros((), np.uint64), np.zeros(len(optimizer._numbers(0.0, 1)), np.float32)
        numbers = parameter("step.numbers", np.float32, self._numbers.shape)
        self._feeds: Feeds = {"step.numbers": self._numbers, "step.key": self._key}
        inputs = [*objective.inputs, *trace.values.values(), numbers, trace.key]

        report, statistics, weights = objective.report, list(trace.updates.values()), [trace.values[v] for v in learnt]
        if self._team.size > 1:
            # Each mean counts by this rank's share of its rows, so that the sum is the mean of the whole batch.
            inputs.append(shares := parameter("step.shares", objective.dtype, [len(report) + 1]))
            report = [value * ops.cast(shares[index], value.dtype) for index, value in enumerate(report)]
            statistics = [value * ops.cast(shares[-1], value.dtype) for value in statistics]
        gradients = autodiff.gradients(_loss_in(report, objective.names), weights)
        if self._team.size > 1:
            report, statistics, gradients = self._summed([report, statistics, gradients])

        finite = ops.less(abs(_loss_in(report, objective.names)), math.inf)
        new: dict[Output, Output] = {}

        def replaced(old: Output, value: Output) -> Output:
            new[old] = ops.where(finite, value, old)
            return new[old]

        for variable, value in zip(trace.updates, statistics, strict=True):
            replaced(trace.values[variable], value)
        self._slots: dict[str, str] = {}
        fed_numbers = [numbers[index] for index in range(len(self._numbers))]
        for variable, weight, gradient in zip(learnt, weights, optimizer._prepared(weights, gradients), strict=True):
            slots = []
            for slot in optimizer._slots():
                label = self._slots[f"{slot}/{self._names[variable]}"] = f"{slot} of {_label(weight)}"
                slots.append(parameter(label, weight.dtype, weight.shape))
                self._pending[label] = np.zeros(weight.static_shape, weight.dtype)
            inputs += slots
            # The weight reads the guarded slots, so that each array is written once.
            slots = list(map(replaced, slots, optimizer._advanced(gradient, slots, fed_numbers[0])))
            replaced(weight, optimizer._moved(weight, gradient, slots, *fed_numbers))
        outputs = {f"new {_label(old)}": value for old, value in new.items()}
        self._graph = Graph(inputs, {"report": objective.joined(report), **outputs})
        self._state = {_label(old): f"new {_label(old)}" for old in new}
        self._kept = {variable: _label(value) for variable, value in trace.values.items() if value in new}
        self._watched = Watched({variable: value for variable, value in trace.values.items() if value not in new})

    def _summed(self, groups: list[list[Output]]) -> list[list[Output]]:
        """Over all ranks, in one message for each element type."""
        everything, team, parts = [value for group in groups for value in group], self._team, {}
        for dtype in dict.fromkeys(value.dtype for value in everything):
            values = [value for value in everything if value.dtype == dtype]
            flat = ops.concat([ops.reshape(value, [-1]) for value in values])
            total = ImpureHost((TensorType(dtype, flat.shape),), "SumOverRanks", lambda x: (team.total(x),))(flat)
            parts[dtype] = iter(ops.split(total, 0, [math.prod(value.static_shape) for value in values]))
        return [[ops.reshape(next(parts[value.dtype]), value.shape) for value in group] for group in groups]

    def _run(self, parts: Sequence[Any]) -> float:
        objective, feeds, step = self._objective, self._feeds, self.count + 1
        assert objective is not None
        samples = len(parts[0])
        if samples:
            objective.feed(parts, feeds)
        elif self._team.size == 1 or self._program is None:
            raise FeedError("the batch has no samples")
        if self._team.size > 1:  # A rank with no samples runs its last batch again, which counts for nothing.
            rows = np.append(objective.rows(feeds), samples) * bool(samples)
            feeds["step.shares"] = (rows / self._team.total(rows)).astype(objective.dtype)
        rate = self.optimizer.learning_rate
        self._numbers[:] = self.optimizer._numbers(rate(step, self.epoch) if callable(rate) else rate, step)
        self._key[()] = (self._first_key + step * _KEY_STEP) % 2**64
        if self._program is None:
            self._program = self._compiled(objective, feeds)
        if self._watched.entries or self._stale or self._pending:
            feeds = feeds | self._pending | (self._claim() if self._stale else {})
            self._watched.feed(feeds)
        self._report = self._program.run(feeds)["report"].tolist()
        self._pending, self._stale, self._ahead = {}, False, True
        loss = self._report[0] if len(self._report) == 1 else objective.loss(self._report)
        if not math.isfinite(loss):
            raise DivergenceError(
                f"the loss is {loss} at step {step}, so that update was not made; "
                "look for NaN in the data, lower the learning rate, or set clip_norm"
            )
        self.count = step
        return loss

    def _compiled(self, objective: Objective, feeds: Feeds) -> Program:
        held = {label: variable.value for variable, label in self._kept.items()}
        return objective.compiled(self._graph, feeds | held, state=self._state, **self._options)

    def _claim(self) -> Feeds:
        for variable in self._kept:
            if variable._keeper is not None and variable._keeper is not self:
                variable._keeper._release()
            variable._keeper = self
        return {label: variable.value for variable, label in self._kept.items()}

    def _hand_back(self) -> None:
        if self._ahead and self._program is not None:
            state, self._ahead = self._program.state, False
            for variable, label in self._kept.items():
                variable._value = read_only(state[label])

    def _release(self) -> None:
        self._hand_back()
        self._stale = True
        for variable in self._kept:
            if variable._keeper is self:
                variable._keeper = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint: the variables, the optimizer's state, and the counters that decide random numbers."""
        self._save(Path(path), {}, {})

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Go back to a checkpoint. The model has its weights from now on, even if it has never been called."""
        arrays, facts = self._team.from_first(lambda: checkpoints.read(Path(path)))
        self._require_seed(facts)
        if self._objective is None:
            weights = {name.removeprefix("variable/"): x for name, x in arrays.items() if name.startswith("variable/")}
            self._filled = restore_variables(self.model, weights)
            if late := sorted(weights.keys() - self._filled):
                warnings.warn(
                    f"{len(late)} of the checkpoint's variables, such as {late[0]}, are not restored before the "
                    "step's first call, since no attribute of the model leads to them; use the saved nn.Module",
                    stacklevel=2,
                )
        self._adopt(arrays, facts)

    def _save(self, path: Path, more_arrays: Mapping[str, Array], more_facts: Mapping[str, Any]) -> None:
        if self._objective is None:
            raise RunError("there is nothing to save before the step's first call")
        state = (self._program.state if self._program else {}) | self._pending
        arrays = {f"variable/{name}": variable.value for variable, name in self._names.items()}
        for name, array in arrays.items():
            if np.isnan(array).any():
                raise DivergenceError(f"{name} holds NaN after step {self.count}, so {path} was left as it was")
        arrays |= {f"optimizer/{name}": state[label] for name, label in self._slots.items()} | dict(more_arrays)
        facts = {"count": self.count, "epoch": self.epoch, "seed": self._seed, **more_facts}
        self._team.from_first(lambda: checkpoints.write(path, arrays, facts))

    def _require_seed(self, facts: Mapping[str, Any]) -> None:
        if facts["seed"] != self._seed:
            raise ModelError(f"the checkpoint was made with seed={facts['seed']}, not {self._seed}; use that seed")

    def _adopt(self, arrays: dict[str, Array], facts: Mapping[str, Any]) -> None:
        if self._objective is None:
            self._restored = arrays
        else:
            self._load(arrays)
        self.count, self.epoch = facts["count"], facts["epoch"]

    def _require_shapes(self, arrays: Mapping[str, Array]) -> None:
        shapes = {f"variable/{name}": variable._value.shape for variable, name in self._names.items()}
        shapes |= {f"optimizer/{name}": self._graph.inputs[label].static_shape for name, label in self._slots.items()}
        checkpoints.require_shapes(
            {name: array for name, array in arrays.items() if not name.startswith("best/")}, shapes
        )

    def _load(self, arrays: Mapping[str, Array]) -> None:
        self._require_shapes(arrays)
        for variable, name in self._names.items():
            if name not in self._filled and not np.array_equal(array := arrays[f"variable/{name}"], variable.value):
                variable.value = array
        self._pending = {label: np.array(arrays[f"optimizer/{name}"]) for name, label in self._slots.items()}
        self._restored, self._filled = None, set()


def _require_lasting_weights(model: Model, objective: Objective) -> None:
    used = objective.trace.values.keys()
    if not (isinstance(model, Module) and used <= set(model.variables().values())):
        with tracing(labeled_trace(training=True, seed=0)) as again:
            objective.signature.call(model)
        if fresh := again.values.keys() - used:
            raise GraphError(
                f"{fresh.pop().name} is made anew at each call of the model, so what it learns would be lost; "
                "make layers once, outside the function"
            )


def _spread(data: Any) -> tuple[Any, ...]:
    return data if type(data) is tuple else () if data is None else (data,)


def _label(value: Any) -> str:
    return value.op.label


def _loss_in(report: Sequence[Output], names: Sequence[str]) -> Output:
    first, *others = (value for value, name in zip(report, names, strict=True) if name == "loss")
    return sum(others, first)
