"""Running a model over a data set without training it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.compiler import Program
from ferrule.ir import Array, Graph, Output
from ferrule.nn.graphs import Graphs, Sequences
from ferrule.nn.ports import Feeds
from ferrule.nn.samples import leaves, map_tree
from ferrule.train.batching import Samples
from ferrule.train.objective import Losses, Metrics, Model, Objective
from ferrule.train.ranks import Ranks
from ferrule.train.step import Watched, labeled_trace


class _Inference:
    """Compiles for the first batch, and sees later changes of the model's variables."""

    def __init__(
        self, model: Model, loss: Losses | None, metrics: Metrics, device: str, threads: int | None, changing: bool
    ) -> None:
        self._model, self._loss, self._metrics, self._changing = model, loss, metrics, changing
        self._options = {"device": device, "threads": threads}
        self._program: Program | None = None

    def _outputs(self, objective: Objective) -> dict[str, Output]:
        raise NotImplementedError

    def _runs(self, samples: Samples, batch_size: int, team: Ranks) -> Iterator[tuple[Feeds, dict[str, Array]]]:
        for choice in samples.choices(batch_size, False, 0, 0, team):
            assert isinstance(choice, slice)
            if choice.start == choice.stop:
                continue
            inputs, targets = samples[choice]
            if self._program is None:
                self._objective = Objective(
                    self._model, inputs, targets, self._loss, self._metrics, labeled_trace(seed=0)
                )
                outputs, values = self._outputs(self._objective), self._objective.trace.values
                graph = Graph([*self._objective.inputs, *values.values()], outputs)
                self._watched = Watched(values, self._changing)
            feeds: Feeds = {}
            self._objective.feed(self._objective.flatten(inputs, targets), feeds)
            self._watched.feed(feeds)
            if self._program is None:
                self._program = self._objective.compiled(graph, feeds, **self._options)
            yield feeds, self._program.run(feeds)


class Evaluator(_Inference):
    def _outputs(self, objective: Objective) -> dict[str, Output]:
        return {"report": objective.joined(objective.report)}

    def __call__(self, samples: Samples, batch_size: int, team: Ranks) -> dict[str, float]:
        sums: Any = 0
        for feeds, results in self._runs(samples, batch_size, team):
            rows = self._objective.rows(feeds).repeat([span.stop - span.start for span in self._objective.spans])
            sums = sums + np.stack([np.where(rows, results["report"], 0) * rows, rows])
        totals, rows = team.total(sums)
        return self._objective.summary((totals / rows).tolist())


class Predictor(_Inference):
    """`predict` for repeated use: it compiles once. The inputs must keep their structure."""

    def __init__(self, model: Model, *, device: str = "cpu", threads: int | None = None) -> None:
        super().__init__(model, None, (), device, threads, False)

    def _outputs(self, objective: Objective) -> dict[str, Output]:
        outputs: dict[str, Output] = {}
        for path, part in leaves(objective.results):
            if isinstance(part, Graphs):  # Padding comes last, where splitting drops it.
                outputs |= {f"rows{path}": part._vertices, f"lengths{path}": part.sizes}
            elif isinstance(part, Sequences):
                outputs |= {f"rows{path}": part.values, f"lengths{path}": part.lengths}
            else:
                outputs[f"rows{path}"] = part
        return outputs

    def __call__(self, inputs: Any, batch_size: int = 256) -> Any:
        runs = [results for _, results in self._runs(Samples((inputs, None)), batch_size, Ranks())]

        def gathered(path: str, part: Any) -> Any:
            if isinstance(part, Output):
                return np.concatenate([np.atleast_1d(results[f"rows{path}"]) for results in runs])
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
    """The model's outputs for all samples: an array, or for graphs and sequences a list with an array for each."""
    return Predictor(model, device=device, threads=threads)(inputs, batch_size)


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
    return Evaluator(model, loss, metrics, device, threads, False)(Samples((inputs, targets)), batch_size, Ranks())
