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
from ferrule.train.step import Step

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
    metrics: Metrics = (),
    validation: tuple[Any, Any] | None = None,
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

    Each callback gets the step and the history after every epoch, and may return True to stop. The `checkpoint` file
    is written after every epoch, and resumed from if it is there. Under MPI, `batch_size` is each rank's.
    """
    step = Step(
        model, loss, optimizer, metrics=metrics, seed=seed, device=device, threads=threads, distributed=distributed
    )
    samples, team, epochs = Samples((inputs, targets)), step._team, whole_number(epochs, "epochs", 0)
    batch_size = whole_number(batch_size, "batch_size", 1)
    if validation is not None and not (isinstance(validation, tuple) and len(validation) == 2):
        raise FeedError("validation must be a pair: (inputs, targets)")
    held_out = None if validation is None else Samples(validation)
    evaluator = Evaluator(model, loss, metrics, device, team.threads if threads is None else threads, True)
    objective = step._built(*samples[0:1])
    cutters = objective.flatten(*samples.cutters)
    if held_out is not None:
        objective.flatten(*held_out.cutters)  # A mistake in its structure shows now, not after an epoch.

    history, best = History(), dict[str, Array]()
    settings: dict[str, Any] = {"samples": samples.count, "batch_size": batch_size * team.size, "shuffle": shuffle}
    path = None if checkpoint is None else Path(checkpoint)
    resumes = path is not None and team.from_first(lambda: _is_there(path))
    data = earlier_data = None if path is None else team.from_first(lambda: fingerprint(cutters, samples.count))
    if path is not None and resumes:
        arrays, facts = _checkpoint(step, path, settings)
        history, earlier_data = History(facts["history"]), facts.get("data", data)
    stop = bool(history and early_stopping and early_stopping._judge(history)[1])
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
            choices = list(samples.choices(batch_size, shuffle, seed, step.epoch, team))
            bar, reports = Progress(progress and team.rank == 0, step.epoch + 1, epochs, len(choices)), []
            for done, choice in enumerate(choices, 1):
                bar.advance(done, step._run([cut(choice) for cut in cutters]))
                reports.append(step._report)
            values = objective.summary(np.mean(reports, 0).tolist())
            if held_out is not None:
                values |= {VALIDATION + name: value for name, value in evaluator(held_out, batch_size, team).items()}
            for name, value in values.items():
                history.setdefault(name, []).append(value)
            bar.finish(values)
            step.epoch += 1
            if early_stopping is not None:
                is_best, stop = early_stopping._judge(history)
                if is_best and early_stopping.restore_best:
                    best = {f"best/{name}": variable.value for variable, name in step._names.items()}
            rate = optimizer.learning_rate
            wishes = [stop, *(bool(callback(step, history)) for callback in callbacks)]
            stop = bool(team.total(np.array([sum(wishes)]))[0])
            if optimizer.learning_rate is not rate and not callable(optimizer.learning_rate):
                settings["learning_rate"] = float(optimizer.learning_rate)
            if path is not None:
                step._save(path, best, {"history": dict(history), "data": data, **settings})
    finally:
        step._release()
    for variable, name in step._names.items() if best else ():
        variable.value = best[f"best/{name}"]
    return history


def _is_there(path: Path) -> bool:
    if not path.parent.is_dir():
        raise MissingFileError(f"the checkpoint's folder {path.parent} is not there; make it first")
    return path.exists()


def _checkpoint(step: Step, path: Path, settings: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
    arrays, facts = step._team.from_first(lambda: checkpoints.read(path))
    for name, value in settings.items():
        if facts.get(name) != value:
            raise ModelError(
                f"{path} is from a run with {name}={facts.get(name)!r}, not {value!r}; "
                "resume with the same settings, or give another path to start afresh"
            )
    step._require_seed(facts)
    step._require_shapes(arrays)
    return arrays, facts


def _resume(step: Step, arrays: dict[str, Array], facts: dict[str, Any], settings: dict[str, Any]) -> dict[str, Array]:
    """Returns the best epoch's weights."""
    step._adopt(arrays, facts)
    if "learning_rate" in facts:  # A callback set it.
        step.optimizer.learning_rate = settings["learning_rate"] = facts["learning_rate"]
    return {name: array for name, array in arrays.items() if name.startswith("best/")}
