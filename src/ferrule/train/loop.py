"""The usual training loop."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import FeedError, MissingFileError, ModelError
from ferrule.ir import Array
from ferrule.train import checkpoints
from ferrule.train.batching import Samples, whole_number
from ferrule.train.checkpoints import fingerprint
from ferrule.train.history import VALIDATION, EarlyStopping, History
from ferrule.train.inference import Evaluator
from ferrule.train.objective import Losses, Metrics, Model
from ferrule.train.optimizers import Optimizer
from ferrule.train.progress import Progress
from ferrule.train.sample_errors import numbered
from ferrule.train.step import Step
from ferrule.train.streams import Stream, data_set, is_stream

Callback = Callable[[Step, History], bool | None]


def fit(
    model: Model,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Losses,
    optimizer: Optimizer,
    batch_size: int = 32,
    epochs: int = 1,
    accumulate: int = 1,
    metrics: Metrics = (),
    validation: Any = None,
    early_stopping: EarlyStopping | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    shuffle: bool | str = True,
    seed: int = 0,
    progress: bool = True,
    device: str = "cpu",
    threads: int | None = None,
    distributed: bool = True,
) -> History:
    """Train `model` in place. A tuple of inputs is its positional arguments, and a dict its keywords.

    `inputs` and `validation` may also be iterables of batches. With `accumulate`, that many batches make one update.
    Each callback gets the step and the history after every epoch, and may return True to stop. The `checkpoint` file
    is written after every epoch, and resumed from if it is there. Under MPI, `batch_size` is each rank's.
    """
    options: dict[str, Any] = {"metrics": metrics, "seed": seed, "device": device, "distributed": distributed}
    options["dynamic"] = is_stream(inputs, model, targets)
    step = Step(model, loss, optimizer, accumulate=accumulate, threads=threads, **options)
    samples, team, epochs = data_set(model, inputs, targets, True), step.team, whole_number(epochs, "epochs", 0)
    batch_size, held_out = whole_number(batch_size, "batch_size", 1), _held_out(model, validation, targets)
    for stream in (samples, held_out):
        if isinstance(stream, Stream):
            stream.require_passes(epochs)
    threads = team.threads if threads is None else threads
    evaluator = Evaluator(model, loss, metrics, True, isinstance(held_out, Stream), device=device, threads=threads)
    objective = step.build(*samples.example())
    if held_out is not None:
        objective.flatten(*held_out.example())  # A mistake in its structure shows now, not after an epoch.

    history, best = History(), dict[str, Array]()
    settings: dict[str, Any] = {"samples": samples.count, "batch_size": batch_size * team.size, "shuffle": shuffle}
    path = None if checkpoint is None else Path(checkpoint)
    resumes = path is not None and team.from_first(lambda: _is_there(path))
    data = earlier_data = None
    if path is not None and isinstance(samples, Samples):
        cutters, count = objective.flatten(*samples.cutters), samples.count
        data = earlier_data = team.from_first(lambda: fingerprint(cutters, count))
    if path is not None and resumes:
        arrays, facts = _checkpoint(step, path, settings)
        history, earlier_data = History(facts["history"]), facts.get("data", data)
    stop = bool(history and early_stopping and early_stopping.judge(history)[1])
    if resumes:
        finished = stop or facts["epoch"] >= epochs
        if earlier_data != data and finished:
            raise ModelError(
                f"the checkpoint {path} is from a finished run on other data, so nothing would be trained; "
                "give another path to start afresh, or more epochs to train on from it"
            )
        if earlier_data != data:
            warnings.warn(f"resuming from the checkpoint {path}, which was trained on other data", stacklevel=2)
        best = _resume(step, arrays, facts, settings)
        if progress and team.rank == 0:
            state = "nothing is left to train" if finished else "resuming"
            print(f"the checkpoint {path} ends after epoch {step.epoch}: {state}", file=sys.stderr, flush=True)
    try:
        while step.epoch < epochs and not stop:
            bar = Progress(progress and team.rank == 0, step.epoch + 1, epochs, samples.length(batch_size, team))
            batches, reports = samples.batches(objective.flatten, team, batch_size, shuffle, seed, step.epoch), []
            for done, (parts, place, is_last) in enumerate(batches, 1):
                with numbered(place):
                    bar.advance(done, step.run(parts, is_last))
                reports.append(step.report)
            values = objective.summary(np.mean(reports, 0).tolist())
            if held_out is not None:
                values |= {VALIDATION + name: value for name, value in evaluator(held_out, batch_size, team).items()}
            for name, value in values.items():
                history.setdefault(name, []).append(value)
            bar.finish(values)
            step.epoch += 1
            if early_stopping is not None:
                is_best, stop = early_stopping.judge(history)
                if is_best and early_stopping.restore_best:
                    best = {f"best/{name}": variable.value for variable, name in step.names.items()}
            rate = optimizer.learning_rate
            wishes = [stop, *(bool(callback(step, history)) for callback in callbacks)]
            stop = bool(team.total(np.array([sum(wishes)]))[0])
            if optimizer.learning_rate is not rate and not callable(optimizer.learning_rate):
                settings["learning_rate"] = float(optimizer.learning_rate)
            if path is not None:
                step.write(path, best, {"history": dict(history), "data": data, **settings})
    finally:
        step.release()
    for variable, name in step.names.items() if best else ():
        variable.value = best[f"best/{name}"]
    return history


def _held_out(model: Model, validation: Any, targets: Any) -> Samples | Stream | None:
    if is_stream(validation, model, key := targets if isinstance(targets, str) else None):
        return data_set(model, validation, key)
    if validation is not None and not (isinstance(validation, tuple) and len(validation) == 2):
        raise FeedError("validation must be a pair, (inputs, targets), or an iterable of batches")
    return None if validation is None else data_set(model, *validation)


def _is_there(path: Path) -> bool:
    if not path.parent.is_dir():
        raise MissingFileError(f"the checkpoint's folder {path.parent} is not there; make it first")
    return path.exists()


def _checkpoint(step: Step, path: Path, settings: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
    arrays, facts = step.team.from_first(lambda: checkpoints.read(path))
    for name, value in settings.items():
        if facts.get(name) != value:
            raise ModelError(
                f"{path} is from a run with {name}={facts.get(name)!r}, not {value!r}; "
                "resume with the same settings, or give another path to start afresh"
            )
    step.check(arrays, facts)
    return arrays, facts


def _resume(step: Step, arrays: dict[str, Array], facts: dict[str, Any], settings: dict[str, Any]) -> dict[str, Array]:
    """Returns the best epoch's weights."""
    step.adopt(arrays, facts)
    if "learning_rate" in facts:  # A callback set it.
        step.optimizer.learning_rate = settings["learning_rate"] = facts["learning_rate"]
    return {name: array for name, array in arrays.items() if name.startswith("best/")}
