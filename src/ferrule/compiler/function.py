"""A graph on a device: its executables, and the decision to load or compile another.

Most graphs have one executable for all inputs. There are more only if code depends on a rank or on a setting that
comes as an input, or if inputs break an assumption (`ir.constraints.Check`).
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from logging import DEBUG, INFO, WARNING
from os import urandom
from typing import Any

from ferrule.backends.device import Accelerator, Device
from ferrule.collector import collector_paused
from ferrule.compiler import store
from ferrule.compiler.log import ProgressLine, log
from ferrule.compiler.request import NeedsInputs, Observer, Request, Shapes
from ferrule.compiler.source import Source
from ferrule.errors import FerruleError, RunError
from ferrule.forking import no_fork
from ferrule.runtime.artifact import Artifact
from ferrule.runtime.executable import Executable, HostFunction, Mismatch, StopTest, Trace

MAX_EXECUTABLES = 32


@dataclass
class Compiler:
    """What all functions of one program share."""

    device: Device
    log_level: int | None = None
    observer: Observer = field(default_factory=Observer)
    # By the name of a function and a number: those in use, or that came with a pickle.
    artifacts: dict[tuple[str, int], Artifact] = field(default_factory=dict)
    # A GPU's executables stand in for their artifacts, since they alone hold the weights.
    uploaded: dict[tuple[str, int], Any] = field(default_factory=dict)
    compilations: int = 0
    cache_hits: int = 0
    parts: int = 0
    host_ops: dict[str, None] = field(default_factory=dict)
    # Every executable draws a node's keys from the first that had it, so that a seed's sequence never starts again.
    random_keys: dict[tuple[Any, ...], HostFunction] = field(default_factory=dict)

    def log(self, level: int, message: str) -> None:
        log(self.log_level, level, message)

    def all_artifacts(self) -> dict[tuple[str, int], Artifact]:
        copies: dict[Any, Any] = {}
        return self.artifacts | {place: each.whole_artifact(copies) for place, each in list(self.uploaded.items())}


class Function:
    """`name` tells it apart from the program's others. `check` says, in a user's terms, why inputs do not fit."""

    def __init__(
        self, compiler: Compiler, source: Source, name: str, check: Callable[[Sequence[Any]], None] | None = None
    ) -> None:
        self.compiler, self.source, self.name, self.check = compiler, source, name, check
        self.executables: list[Executable] = []
        self.count = 0
        self.reason = "it is compiled when a run first reaches it"
        # Only those who need another executable take it.
        self.lock = threading.Lock()

    def run(self, arguments: Sequence[Any], should_stop: StopTest = None, trace: Trace | None = None) -> list[Any]:
        executables, request = self.executables, None
        while True:
            reason, is_general = None, False
            for executable in executables:
                try:
                    return executable(arguments, should_stop, trace)
                except Mismatch as mismatch:
                    reason, is_general = str(mismatch), is_general or mismatch.kind == "assumed"
            if self.check is not None:
                self.check(arguments)
            with no_fork(), self.lock:
                if self.executables is executables and not self._load():
                    if request is not None and request.is_general >= is_general:
                        raise RunError(f"code does not fit the inputs that it was compiled for ({reason}); report this")
                    self.compiler.log(WARNING, f"a run waits for the compiler: {reason or self.reason}")
                    self._compile(request := Request(arguments=arguments, is_general=is_general))
                executables = self.executables

    def prepare(self, shapes: Shapes | None = None, may_compile: bool = True) -> None:
        """Have an executable ready, if that is possible before a run.

        Without `shapes`, what is wrong with the graph is left for a run to meet: it may never get here.
        """
        with no_fork(), self.lock:
            try:
                if not self._load() and may_compile:
                    self._compile(Request(shapes or {}))
            except (NeedsInputs, FerruleError) as obstacle:
                if shapes is not None and isinstance(obstacle, FerruleError):
                    raise
                self.reason = str(obstacle)
                self.compiler.log(INFO, f"compiling waits for the first run: {obstacle}")

    def _load(self) -> bool:
        compiler, place = self.compiler, (self.name, self.count)
        if (artifact := compiler.artifacts.get(place)) is None:
            if self.count >= MAX_EXECUTABLES or (artifact := store.read_artifact(self._key())) is None:
                return False
            compiler.cache_hits += 1
            compiler.log(DEBUG, f"code for {self._title()} came from the cache")
            store.keep(self.source, None, None)
        self._add(artifact)
        return True

    def _compile(self, request: Request) -> None:
        from ferrule.compiler.pipeline import build

        compiler, start, progress = self.compiler, time.perf_counter(), ProgressLine()
        try:
            with collector_paused():
                artifact = build(self.source.open(), compiler.device, request, compiler.observer, progress)
        finally:
            progress.close()
        artifact = replace(artifact, name=urandom(16).hex())
        if (key := self._key()) is not None:
            artifact = store.with_shared_weights(artifact)
        compiler.compilations += 1
        compiler.observer.built(compiler.parts)
        seconds = time.perf_counter() - start
        compiler.log(INFO, f"compiled {self._title()} in {seconds:.2f} s, to {len(artifact.steps)} steps")
        is_kept = self.count < MAX_EXECUTABLES
        self._add(artifact)
        store.keep(self.source, key if is_kept else None, artifact, seconds_to_spare=seconds / 25)

    def _key(self) -> str | None:
        return store.artifact_key(self.source.key, self.compiler.device.identity, self.name, self.count)

    def _title(self) -> str:
        return f"the graph {self.source.interface.name!r:.80}"

    def _add(self, artifact: Artifact) -> None:
        compiler = self.compiler
        executable = compiler.device.load(artifact)
        executable.part, compiler.parts = compiler.parts, compiler.parts + 1
        if isinstance(compiler.device, Accelerator):
            executable.artifact = replace(artifact, weights=[])  # They are on the device now.
            compiler.artifacts.pop((self.name, self.count), None)
            if self.count < MAX_EXECUTABLES:
                compiler.uploaded[self.name, self.count] = executable
        elif self.count < MAX_EXECUTABLES:
            compiler.artifacts[self.name, self.count] = artifact
        if artifact.graphs:
            from ferrule.compiler.host import host_functions

            make = partial(self._inner, artifact.name)
            executable.host_functions = host_functions(artifact.graphs, make, executable.inner, compiler.random_keys)
            compiler.host_ops |= {graph.label: None for graph in artifact.graphs if graph.kind == "numpy"}
        # The first is kept for good: it is the one for the usual inputs.
        self.executables = [*self.executables[:1], *self.executables[1:][2 - MAX_EXECUTABLES :], executable]
        self.count += 1

    def _inner(self, name: str, call: int, graph: Any, number: int) -> Function:
        return Function(self.compiler, Source.of(graph, self.source.key), f"{name} {call} {number}")

    def all_executables(self) -> list[Executable]:
        """Its own, and those of the functions that they call."""
        own = self.executables
        return [*own, *(each for executable in own for inner in executable.inner for each in inner.all_executables())]
