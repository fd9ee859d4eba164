"""One compiled training step. Its program keeps the weights and the optimizer's state."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.compiler import Program
from ferrule.errors import FeedError, GraphError, ModelError, RunError
from ferrule.ir import Array, Output
from ferrule.nn.module import Module, names_of, restore_variables
from ferrule.nn.ports import Feeds
from ferrule.nn.samples import SampleError, normalized
from ferrule.nn.variables import Trace, Variable, tracing
from ferrule.train import checkpoints
from ferrule.train.batching import check_columns, whole_number
from ferrule.train.objective import Losses, Metrics, Model, Objective, objective_for
from ferrule.train.optimizers import Optimizer
from ferrule.train.ranks import ranks
from ferrule.train.sample_errors import first_not_finite
from ferrule.train.update import GROUP, NUMBERS, PRESENT, SHARES, RankSum, Update, label_of

# An odd number with well-mixed bits. Keys are hashed again where they are used.
_KEY_STEP = 0xD1342543DE82EF95


class DivergenceError(RunError, FloatingPointError):
    """The loss or a weight is no longer a finite number."""


class _SampleDivergenceError(SampleError, DivergenceError):
    pass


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

    It compiles on the first call: if `dynamic`, for every size that the weights allow. With `accumulate`, that many
    calls make one update. Under MPI every rank must call it, each with its own share of the batch.

    `team`, `names`, `report`, `program` and the methods from `build` on are for the loop, variables and benchmarks.
    """

    def __init__(
        self,
        model: Model,
        loss: Losses,
        optimizer: Optimizer,
        *,
        metrics: Metrics = (),
        accumulate: int = 1,
        dynamic: bool = True,
        seed: int = 0,
        device: str = "cpu",
        threads: int | None = None,
        distributed: bool = True,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise GraphError(f"the optimizer must be one such as train.Adam(1e-3), not {optimizer!r}")
        if loss is None:
            raise GraphError("training needs a loss, such as train.mse")
        self.model, self.optimizer, self.team = model, optimizer, ranks(distributed)
        # How many updates were made, and the epoch that schedules are told of.
        self.count, self.epoch = 0, 0
        self.names: dict[Variable, str] = {}
        self.report: list[float] = []
        self.program: Program | None = None
        self._loss, self._metrics, self._seed = loss, metrics, whole_number(seed, "seed", 0)
        self._accumulate, self._dynamic = whole_number(accumulate, "accumulate", 1), dynamic
        # The batches whose gradients wait for an update, and their rows.
        self._waiting, self._waiting_rows = 0, 0.0
        self._options = {"device": device, "threads": self.team.threads if threads is None else threads}
        self._objective: Objective | None = None
        self._plain_form: list[Any] = []
        # A checkpoint that waits for the first call, and the variables that have their values from it already.
        self._restored: dict[str, Array] | None = None
        self._filled: set[str] = set()
        # State to feed in the next run; whether the variables must be fed too; whether the step has newer values.
        self._pending: Feeds = {}
        self._stale, self._ahead = True, False

    def __call__(self, inputs: Any, targets: Any = None, *, last: bool = False) -> float:
        """With `last`, it updates now, even if fewer than `accumulate` batches have come."""
        parts = [*_spread(inputs), *_spread(targets)]
        form = [type(inputs), type(targets), *[part.ndim if type(part) is np.ndarray else type(part) for part in parts]]
        if form != self._plain_form:  # Walking the structure would take a good part of a small step's time.
            check_columns(self.model, inputs, targets, trains=True)
            (inputs, targets), _ = normalized((inputs, targets), "batch")
            given, parts = parts, self.build(inputs, targets).flatten(inputs, targets)
            if len(given) == len(parts) and all(
                a is b and type(a) is not list for a, b in zip(given, parts, strict=True)
            ):
                self._plain_form = form
        return self.run(parts, last)

    @property
    def metrics(self) -> dict[str, float]:
        """The loss and the metrics of the last batch."""
        return self._objective.summary(self.report) if self._objective and self.report else {}

    @property
    def compilations(self) -> int:
        return self.program.compilations if self.program else 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint: the variables, the optimizer's state, and the counters that decide random numbers."""
        self.write(Path(path), {}, {})

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Go back to a checkpoint. The model has its weights from now on, even if it has never been called."""
        arrays, facts = self.team.from_first(lambda: checkpoints.read(Path(path)))
        self.check(arrays, facts)
        if self._objective is None:
            weights = {name.removeprefix("variable/"): x for name, x in arrays.items() if name.startswith("variable/")}
            self._filled = restore_variables(self.model, weights)
            if late := sorted(weights.keys() - self._filled):
                warnings.warn(
                    f"{len(late)} of the checkpoint's variables, such as {late[0]}, are not restored before the "
                    "step's first call, since no attribute of the model leads to them; use the saved nn.Module",
                    stacklevel=2,
                )
        self.adopt(arrays, facts)

    def build(self, inputs: Any, targets: Any) -> Objective:
        """Make the graph for batches like this normalized one, unless it is there."""
        if self._objective is None:
            if not normalized(inputs)[1]:
                raise FeedError("the first batch has no samples")
            total = RankSum(self.team) if self.team.size > 1 else None
            trace = Trace(training=True, seed=self._seed, as_inputs=True, total=total)
            objective = objective_for(self.model, inputs, targets, self._loss, self._metrics, trace, self._dynamic)
            _require_lasting_weights(self.model, objective)
            values = objective.trace.values
            self.names = names_of(self.model, values)
            if total:
                first = self.team.from_first(lambda: [variable.value for variable in values])
                for variable, array in zip(values, first, strict=True):
                    if not np.array_equal(array, variable.value):
                        variable.value = array
            is_on_host = self._options["device"] in ("cpu", "reference")
            self._update = Update(objective, self.optimizer, self.names, total, self._accumulate > 1, is_on_host)
            self._allocate(objective)
            self._objective = objective
        if self._restored is not None:
            self._load(self._restored)
        return self._objective

    def _allocate(self, objective: Objective) -> None:
        update, values = self._update, objective.trace.values
        entropy = np.random.SeedSequence([self._seed, self.team.rank])
        self._first_key = int(entropy.generate_state(1, np.uint64)[0])
        self._key, self._numbers = np.zeros((), np.uint64), np.zeros(len(self.optimizer.numbers(0.0, 1)), np.float32)
        self._feeds: Feeds = {NUMBERS: self._numbers, label_of(objective.trace.key): self._key}
        self._pending = {x: np.zeros(update.graph.inputs[x].static_shape, np.float32) for x in update.slots.values()}
        changing = {*update.state, *update.tables}
        self._kept = {variable: label_of(value) for variable, value in values.items() if label_of(value) in changing}
        self._watched = Watched({variable: value for variable, value in values.items() if variable not in self._kept})

    def run(self, parts: Sequence[Any], last: bool = False) -> float:
        """The step on a batch as `Objective.flatten` gives it."""
        objective, feeds, step = self._objective, self._feeds, self.count + 1
        assert objective is not None
        samples, applies, rows = len(parts[0]), last or self._waiting + 1 >= self._accumulate, 0.0
        if samples:
            objective.feed(parts, feeds)
        elif self.team.size == 1 or self.program is None:
            raise FeedError("the batch has no samples")
        if self.team.size > 1 or self._accumulate > 1:
            rows = self._weigh(objective, samples, applies)
        rate = self.optimizer.learning_rate
        self._numbers[:] = self.optimizer.numbers(rate(step, self.epoch) if callable(rate) else rate, step)
        self._key[()] = (self._first_key + (self.count * self._accumulate + self._waiting + 1) * _KEY_STEP) % 2**64
        if self._watched.entries or self._stale or self._pending:
            feeds = self._with_state(self._pending | (self._claim() if self._stale else {}))
        if self.program is None:
            self.program = objective.compiled(self._update.graph, feeds, self._update.state, **self._options)
        results = objective.run(self.program, feeds)
        for update in self._update.row_updates:
            changes = results[update.changes]
            for label in update.labels:
                feeds[label][results[update.places][changes]] = results[f"new {label}"][changes]
        self.report = results["report"].tolist()
        self._pending, self._stale, self._ahead = {}, False, True
        loss = self.report[0] if len(self.report) == 1 else objective.loss(self.report)
        if not math.isfinite(loss):
            fault = f"the loss is {loss} at step {step}, so that update was not made"
            if found := first_not_finite(objective.ports, feeds):
                raise _SampleDivergenceError(found[0], f"{found[1]}, and {fault}; replace it or leave the sample out")
            raise DivergenceError(f"{fault}; look for NaN in the data, lower the learning rate, or set clip_norm")
        if applies:
            self.count, self._waiting, self._waiting_rows = step, 0, 0.0
        else:
            self._waiting, self._waiting_rows = self._waiting + 1, rows
        return loss

    def _weigh(self, objective: Objective, samples: int, applies: bool) -> float:
        """Feed this batch's shares of the whole. Returns the rows of all batches since the last update."""
        # A rank with no samples runs its last batch again, which counts for nothing.
        own = np.append(objective.rows(self._feeds), samples) * bool(samples)
        totals = self.team.total(own)
        rows = self._waiting_rows + float(totals[0])
        if self.team.size > 1:
            self._feeds[SHARES] = (own / totals).astype(objective.dtype)
            self._feeds[PRESENT] = np.array(bool(samples), np.float32)
        if self._accumulate > 1:
            self._feeds[GROUP] = np.array([totals[0] / rows, applies], np.float32)
        return rows

    def _with_state(self, state: Feeds) -> Feeds:
        """Tables that are updated by rows are written in place, so the step feeds copies of its own."""
        for label in state.keys() & self._update.tables:
            self._feeds[label] = np.array(state.pop(label))
        feeds = self._feeds | state
        self._watched.feed(feeds)
        return feeds

    def _state(self) -> Feeds:
        tables = {label: self._feeds[label].copy() for label in self._update.tables if label in self._feeds}
        return (self.program.state if self.program else {}) | tables

    def _claim(self) -> Feeds:
        for variable in self._kept:
            if variable.keeper is not None and variable.keeper is not self:
                variable.keeper.release()
            variable.keeper = self
        return {label: variable.value for variable, label in self._kept.items()}

    def last_feeds(self) -> Feeds:
        """What `program` needs to repeat the last batch, for a profile."""
        return self._with_state({})

    def hand_back(self) -> None:
        """Give the variables their newest values."""
        if self._ahead:
            state, self._ahead = self._state(), False
            for variable, label in self._kept.items():
                variable.receive(state[label])

    def release(self) -> None:
        """Hand back, and read the variables anew before the next run."""
        self.hand_back()
        self._stale = True
        for variable in self._kept:
            if variable.keeper is self:
                variable.keeper = None

    def write(self, path: Path, more_arrays: Mapping[str, Array], more_facts: Mapping[str, Any]) -> None:
        """`save`, with more in the file."""
        if self._objective is None:
            raise RunError("there is nothing to save before the step's first call")
        state = self._state() | self._pending
        arrays = {f"variable/{name}": variable.value for variable, name in self.names.items()}
        for name, array in arrays.items():
            if np.isnan(array).any():
                raise DivergenceError(f"{name} holds NaN after step {self.count}, so {path} was left as it was")
        arrays |= {f"optimizer/{name}": state[label] for name, label in self._update.slots.items()} | dict(more_arrays)
        facts = {"count": self.count, "epoch": self.epoch, "seed": self._seed, **more_facts}
        if self._accumulate > 1:
            facts |= {"accumulate": self._accumulate, "waiting": [self._waiting, self._waiting_rows]}
        self.team.from_first(lambda: checkpoints.write(path, arrays, facts))

    def check(self, arrays: Mapping[str, Array], facts: Mapping[str, Any]) -> None:
        """Refuse a checkpoint of another training, as far as that shows yet."""
        for name, own in (("seed", self._seed), ("accumulate", self._accumulate)):
            if (found := facts.get(name, 1)) != own:
                raise ModelError(f"the checkpoint was made with {name}={found}, not {own}; use that {name}")
        if self._objective is not None:
            self._require_shapes(arrays)

    def adopt(self, arrays: dict[str, Array], facts: Mapping[str, Any]) -> None:
        """Go on from a checkpoint that has been checked."""
        if self._objective is None:
            self._restored = arrays
        else:
            self._load(arrays)
        self.count, self.epoch = facts["count"], facts["epoch"]
        self._waiting, self._waiting_rows = facts.get("waiting", (0, 0.0))

    def _require_shapes(self, arrays: Mapping[str, Array]) -> None:
        shapes, inputs = (
            {f"variable/{name}": each.shape for each, name in self.names.items()},
            self._update.graph.inputs,
        )
        shapes |= {f"optimizer/{name}": inputs[label].static_shape for name, label in self._update.slots.items()}
        checkpoints.require_shapes(
            {name: array for name, array in arrays.items() if not name.startswith("best/")}, shapes
        )

    def _load(self, arrays: Mapping[str, Array]) -> None:
        self._require_shapes(arrays)
        for variable, name in self.names.items():
            if name not in self._filled and not np.array_equal(array := arrays[f"variable/{name}"], variable.value):
                variable.value = array
        self._pending = {label: np.array(arrays[f"optimizer/{name}"]) for name, label in self._update.slots.items()}
        self._restored, self._filled = None, set()


def _require_lasting_weights(model: Model, objective: Objective) -> None:
    used = objective.trace.values.keys()
    if not (isinstance(model, Module) and used <= set(model.variables().values())):
        with tracing(objective.trace.again(objective.trace.examples)) as again:
            objective.signature.call(model)
        if fresh := again.values.keys() - used:
            raise GraphError(
                f"{fresh.pop().name} is made anew at each call of the model, so what it learns would be lost; "
                "make layers once, outside the function"
            )


def _spread(data: Any) -> tuple[Any, ...]:
    return data if type(data) is tuple else () if data is None else (data,)
