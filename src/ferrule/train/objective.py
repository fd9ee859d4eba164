"""A model, its targets, its losses and its metrics, traced into one graph's values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.api import compile
from ferrule.compiler import Program
from ferrule.errors import FeedError, GraphError, IndexRangeError, UnsupportedError
from ferrule.ir import Array, DType, Graph, Output, Size, TensorType
from ferrule.ir.sizes import Symbol, substitute, symbol
from ferrule.nn.calls import Call, first_call
from ferrule.nn.graphs import GraphBatch, Graphs, Sequences
from ferrule.nn.module import Module
from ferrule.nn.ports import BATCH, ArrayPort, Feeds, Port, SequencePort, Signature, in_order
from ferrule.nn.samples import is_graph_list, is_uniform, leaves, map_tree, stacked
from ferrule.nn.variables import Trace, tracing
from ferrule.ops.composite import traced
from ferrule.ops.elementwise import at_least_float32
from ferrule.train.losses import Loss
from ferrule.train.metrics import Metric
from ferrule.train.sample_errors import explained

Model = Callable[..., Any]
Losses = Loss | tuple[Loss, ...] | Mapping[str, Loss]
Metrics = Sequence[Loss] | Mapping[str, Loss]


class RowsPort(SequencePort):
    """Targets with a row for each vertex or step: a list of arrays, or graphs, of which the vertex features count."""

    def __init__(self, name: str, example: Any) -> None:
        first: Any = example if isinstance(example, GraphBatch) else example[0]
        super().__init__(name, [first if isinstance(first, np.ndarray) else first.vertices])

    def declare(self, name: str) -> dict[str, tuple[DType, tuple[Size | str, ...]]]:
        rows, index = f"{name}.row_count", np.dtype(np.int64)
        return {
            f"{name}.rows": (self.dtype, (rows, *self.rest)),
            f"{name}.owners": (index, (rows,)),
            f"{name}.places": (index, (rows,)),
            f"{name}.lengths": (index, (BATCH,)),
        }

    def feed(self, leaf: Any, feeds: Feeds, padded: bool) -> None:
        if isinstance(leaf, GraphBatch):
            leaf = np.split(leaf.vertices, leaf.sizes.cumsum()[:-1])
        elif is_graph_list(leaf):
            leaf = [graph.vertices for graph in leaf]
        feeds.update(zip(self.declared, self.joined(leaf), strict=True))


def _target_port(name: str, example: Any, predicted: Any, sizes: Mapping[Symbol, int]) -> Port:
    """Where the prediction has an open size, a target of that size in the first batch follows it."""
    shape = predicted.shape if isinstance(predicted, Output) and isinstance(predicted.type, TensorType) else ()
    if not isinstance(example, np.ndarray) and not (is_uniform(example) and shape[:1] == (symbol(BATCH),)):
        return RowsPort(name, example)
    found, followed = [substitute(size, sizes) for size in shape[1:]], list(stacked(example, name).shape[1:])
    # The target may lack an axis of classes, most often the last.
    places = itertools.combinations(range(len(found)), min(len(found), len(followed)))
    axes = next((each for each in places if all(found[a] == n for a, n in zip(each, followed, strict=False))), None)
    for index, axis in enumerate(range(min(len(found), len(followed))) if axes is None else axes):
        if found[axis] == followed[index]:
            followed[index] = shape[axis + 1]
    return ArrayPort(name, example, followed)


class Objective(Call):
    """`report` lists each target's loss and then its metrics. Without a loss there are only `results`."""

    def __init__(
        self, model: Model, targets: Any, loss: Losses | None, metrics: Metrics, signature: Signature, trace: Trace
    ) -> None:
        super().__init__(model, signature, trace)
        outputs = dict(leaves(self.results))

        def port(path: str, example: Any) -> Port:
            predicted = outputs.get(path, next(iter(outputs.values())))
            return _target_port(f"expected{path}", example, predicted, trace.examples)

        self.targets = map_tree(port, targets)
        self.target_ports: list[Port] = [port for _, port in leaves(self.targets)]
        self.ports = [*self.signature.ports, *self.target_ports]
        self.report: list[Output] = []
        # For each entry of the report: its name, and the number of the target that it is a mean over.
        self.names: list[str] = []
        self.terms: list[int] = []
        # An entry may hold several means. Where each lies in the joined report, and what makes one number of it.
        self.spans: list[slice] = []
        self.finishes: list[Callable[[Sequence[float]], float]] = []
        # For each target, the input that has as many rows as its means are over; and pairs that must be equal.
        self.counted: list[str] = []
        self.equal_lengths: list[tuple[str, str]] = []
        with tracing(trace):
            if loss is not None:
                self._measure(loss, metrics if isinstance(metrics, Mapping) else _by_name(metrics))
        self.dtype = np.result_type(np.float32, *(value.dtype for value in self.report))

    @property
    def values(self) -> list[Output]:
        return [*super().values, *self.report]

    def _measure(self, loss: Losses, metrics: Mapping[str, Loss]) -> None:
        outputs, losses = dict(leaves(self.results)), dict(leaves(loss))
        pairs = list(leaves(self.targets)) or [("", None)]
        for term, (path, port) in enumerate(pairs):
            if port is None:
                arguments = [self.results]
                self.counted.append(list(self.ports[0].declared)[-1])
            elif path in outputs or len(outputs) == len(pairs) == 1:
                arguments = self._compared(outputs.get(path, next(iter(outputs.values()))), port)
            else:
                raise FeedError(
                    f"the model gives {['output' + name for name in outputs]}, and nothing for {port.name}; "
                    "give targets in the same tuple or dict"
                )
            own = losses.get(path, losses.get(""))
            for name, function in [("loss", own), *metrics.items()]:
                if not callable(function):
                    raise GraphError(f"the {name}{path} must be a function such as train.mse, not {function!r}")
                metric = function if isinstance(function, Metric) and name != "loss" else None
                value = (metric.means if metric else function)(*arguments)
                if not isinstance(value, Output):
                    raise GraphError(f"the {name} must give a graph value, not {value!r}; build it with ferrule.ops")
                if metric is None or not value.rank:
                    value = ops.cast(ops.reduce_mean(at_least_float32(value)), np.float32)
                start = self.spans[-1].stop if self.spans else 0
                self.report.append(value)
                self.spans.append(slice(start, start + math.prod(value.static_shape)))
                self.finishes.append(_on_numbers(metric.finish, value) if metric else sum)
                self.names.append(name if name == "loss" or len(pairs) == 1 else name + path)
                self.terms.append(term)

    def _compared(self, predicted: Any, port: Port) -> list[Output]:
        expected, *places = inputs = port.inputs()
        self.inputs += inputs
        self.counted.append(next(iter(port.declared)))
        if isinstance(predicted, Graphs | Sequences):
            lengths = predicted.sizes if isinstance(predicted, Graphs) else predicted.lengths
            self.equal_lengths.append((getattr(lengths.op, "label", ""), list(port.declared)[-1]))
            if not places:
                raise FeedError(
                    f"the model gives {type(predicted).__name__}, so {port.name} must be a list with an array for each "
                    "sample; or end the model in a readout"
                )
            predicted = (
                predicted.vertices if isinstance(predicted, Graphs) else ops.gather(predicted.values, places[:2])
            )
        if not isinstance(predicted.type, TensorType):
            raise UnsupportedError(
                f"the model gives {predicted.type}, and a loss needs a tensor of known rank; if the model is from a "
                "file, choose an earlier value with outputs=, or use a file whose inputs have shapes and that has no "
                "tensor arrays"
            )
        return [at_least_float32(predicted), expected]

    def flatten(self, inputs: Any, targets: Any) -> list[Any]:
        return [*self.signature.flatten(inputs), *in_order(self.targets, targets, "the targets")]

    def feed(self, parts: Sequence[Any], feeds: Feeds) -> None:
        padded = not self.trace.exact
        for port, part in zip(self.ports, parts, strict=True):
            port.feed(part, feeds, padded)
        if self.trace.fixed_batch not in (None, len(parts[0])):
            raise FeedError(
                f"the loaded model only takes batches of {self.trace.fixed_batch}, but got {len(parts[0])} samples; "
                "set batch_size to that, with no short last batch, or export the model with an open batch size"
            )
        for ours, theirs in self.equal_lengths:
            if ours in feeds and not np.array_equal(feeds[ours], feeds[theirs]):
                raise FeedError(f"{ours} is {feeds[ours]}, but {theirs} is {feeds[theirs]}; give a target for each row")

    def rows(self, feeds: Feeds) -> Array:
        """For each entry of the report, how many rows it is a mean of."""
        return np.array([len(feeds[self.counted[term]]) for term in self.terms], np.float64)

    def joined(self, report: Sequence[Output]) -> Output:
        return ops.concat([ops.reshape(ops.cast(value, self.dtype), [-1]) for value in report])

    def loss(self, report: Sequence[float]) -> float:
        return sum(report[span.start] for name, span in zip(self.names, self.spans, strict=True) if name == "loss")

    def summary(self, report: Sequence[float]) -> dict[str, float]:
        values = dict.fromkeys(self.names, 0.0)
        for name, span, finish in zip(self.names, self.spans, self.finishes, strict=True):
            values[name] += finish(report[span])
        return values

    def compiled(self, graph: Graph, feeds: Feeds, state: Mapping[str, str] | None = None, **options: Any) -> Program:
        """Sizes that may vary are open from the start, so that they cause no second compilation.

        The batch's size is fixed if no array's size is open, since that code is quicker.
        """
        shapes: dict[str, Sequence[int | str]] = {name: array.shape for name, array in feeds.items()}
        for port in self.ports:
            for name, (_, shape) in port.declared.items():
                batch = BATCH if self.signature.opened else len(feeds[name])
                shapes[name] = [
                    batch if size == BATCH else size if isinstance(size, int) else str(size) for size in shape
                ]
        return compile(graph, shapes=shapes, state=state, **options)

    def run(self, program: Program, feeds: Feeds) -> dict[str, Array]:
        try:
            return program.run(feeds)
        except IndexRangeError as error:
            raise explained(error, self.signature.ports, self.target_ports, feeds) from None


def objective_for(
    model: Model, inputs: Any, targets: Any, loss: Losses | None, metrics: Metrics, trace: Trace, dynamic: bool
) -> Objective:
    """For batches like this one. If `dynamic`, also for all other sizes that the model allows."""
    if not callable(model) or isinstance(model, type):
        raise GraphError(
            f"a model is a layer or a function of graph values, not {model!r}; for a Graph use nn.Imported"
        )
    objective = first_call(partial(Objective, model, targets, loss, metrics), Signature(model, inputs), trace, dynamic)
    if isinstance(model, Module):
        model.remember(objective.signature, trace.training)
    return objective


def _on_numbers(finish: Callable[[Output], Output], means: Output) -> Callable[[Sequence[float]], float]:
    shape = means.static_shape
    evaluate = traced(lambda x: [finish(x)], [np.zeros(shape)])
    return lambda numbers: float(evaluate(np.reshape(numbers, shape))[0])


def _by_name(metrics: Sequence[Loss]) -> dict[str, Loss]:
    metrics = [metrics] if callable(metrics) else metrics
    named = {getattr(getattr(metric, "func", metric), "__name__", "metric"): metric for metric in metrics}
    if len(named) < len(metrics) or "loss" in named:
        raise GraphError(f"the metrics' names {list(named)} clash; give them in a dict, by name")
    return named
