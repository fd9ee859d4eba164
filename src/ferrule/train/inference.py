"""Running a model over a data set without training it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.compiler import Program
from ferrule.ir import Array, Graph, Output
from ferrule.nn.graphs import Graphs, Sequences, rows_of
from ferrule.nn.ports import Feeds
from ferrule.nn.samples import leaves, map_tree
from ferrule.nn.variables import Trace
from ferrule.train.batching import Samples
from ferrule.train.objective import Losses, Metrics, Model, Objective, objective_for
from ferrule.train.ranks import Ranks
from ferrule.train.sample_errors import numbered
from ferrule.train.step import Watched
from ferrule.train.streams import Stream, data_set, is_stream


class _Inference:
    """Compiles for the first batch, and sees later changes of the model's variables."""

    def __init__(
        self, model: Model, loss: Losses | None, metrics: Metrics, changing: bool, dynamic: bool, **options: Any
    ) -> None:
        self._model, self._loss, self._metrics = model, loss, metrics
        self._changing, self._dynamic, self._options = changing, dynamic, options
        self._program: Program | None = None

    @property
    def compilations(self) -> int:
        return self._program.compilations if self._program else 0

    def _outputs(self, objective: Objective) -> dict[str, Output]:
        raise NotImplementedError

    def _targets(self, targets: Any) -> Any:
        return None if self._loss is None else targets

    def _runs(self, data: Samples | Stream, batch_size: int, team: Ranks) -> Iterator[tuple[Feeds, dict[str, Array]]]:
        if self._program is None:
            (inputs, targets), trace = data.example(), Trace(seed=0, as_inputs=True)
            self._objective = objective_for(
                self._model, inputs, self._targets(targets), self._loss, self._metrics, trace, self._dynamic
            )
            values = self._objective.trace.values
            graph = Graph([*self._objective.inputs, *values.values()], self._outputs(self._objective))
            self._watched = Watched(values, self._changing)
        objective = self._objective
        for parts, place, _ in data.batches(lambda x, y: objective.flatten(x, self._targets(y)), team, batch_size):
            if not len(parts[0]):
                continue
            with numbered(place):
                feeds: Feeds = {}
                objective.feed(parts, feeds)
                self._watched.feed(feeds)
                if self._program is None:
                    self._program = objective.compiled(graph, feeds, **self._options)
                results = objective.run(self._program, feeds)
            yield feeds, results


class Evaluator(_Inference):
    def _outputs(self, objective: Objective) -> dict[str, Output]:
        return {"report": objective.joined(objective.report)}

    def __call__(self, data: Samples | Stream, batch_size: int, team: Ranks) -> dict[str, float]:
        sums: Any = 0
        for feeds, results in self._runs(data, batch_size, team):
            rows = self._objective.rows(feeds).repeat([span.stop - span.start for span in self._objective.spans])
            sums = sums + np.stack([np.where(rows, results["report"], 0) * rows, rows])
        totals, rows = team.total(sums)
        return self._objective.summary((totals / rows).tolist())


class Predictor(_Inference):
    """`predict` for repeated use. It compiles once: if `dynamic`, for every size that the weights allow."""

    def __init__(self, model: Model, *, dynamic: bool = True, device: str = "cpu", threads: int | None = None) -> None:
        super().__init__(model, None, (), False, dynamic, device=device, threads=threads)

    def _outputs(self, objective: Objective) -> dict[str, Output]:
        outputs: dict[str, Output] = {}
        for path, part in leaves(objective.results):
            if isinstance(part, Graphs):  # Padding comes last, where splitting drops it.
                outputs |= {f"rows{path}": rows_of(part), f"lengths{path}": part.sizes}
            elif isinstance(part, Sequences):
                outputs |= {f"rows{path}": part.values, f"lengths{path}": part.lengths}
            else:
                outputs[f"rows{path}"] = part
        return outputs

    def __call__(self, inputs: Any, batch_size: int = 256) -> Any:
        runs = [results for _, results in self._runs(data_set(self._model, inputs, None), batch_size, Ranks())]

        def gathered(path: str, part: Any) -> Any:
            if isinstance(part, Output):
                batches = [np.atleast_1d(results[f"rows{path}"]) for results in runs]
                if len({batch.shape[1:] for batch in batches}) == 1:
                    return np.concatenate(batches)
                return [sample for batch in batches for sample in batch]
            pieces = []
            for results in runs:
                rows, lengths = results[f"rows{path}"], results[f"lengths{path}"]
                each = np.split(rows, lengths.cumsum())[:-1] if isinstance(part, Graphs) else rows
                pieces += [piece[:length] for piece, length in zip(each, lengths, strict=True)]
            return pieces

        return map_tree(gathered, self._objective.results)


def predict(
    model: Model, inputs: Any, *, batch_size: int = 256, device: str = "cpu", threads: int | None = None
) -> Any:
    """The model's outputs for all samples: an array, or if their sizes vary a list with an array for each."""
    return Predictor(model, dynamic=is_stream(inputs, model), device=device, threads=threads)(inputs, batch_size)


def evaluate(
    model: Model,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Losses,
    metrics: Metrics = (),
    batch_size: int = 256,
    device: str = "cpu",
    threads: int | None = None,
) -> dict[str, float]:
    """The loss and the metrics, as means over all samples whatever the batch size."""
    evaluator = Evaluator(
        model, loss, metrics, False, is_stream(inputs, model, targets), device=device, threads=threads
    )
    return evaluator(data_set(model, inputs, targets), batch_size, Ranks())
