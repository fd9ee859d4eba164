"""Artifacts in the cache. Their weights are entries of their own, so that all who pack one alike share it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ferrule.cache import MODELS, digest, finish_writing, read, trim, write, write_later
from ferrule.compiler.source import Source, version_digest
from ferrule.errors import FerruleError
from ferrule.runtime.artifact import Artifact
from ferrule.runtime.system import release_free_memory
from ferrule.runtime.weights import MissingWeight, WeightSpace, shared_weight, stored_weights

# A smaller model is not worth a look at the whole cache, nor a search for memory to give back.
LARGE_BYTES = 1 << 20
WRITTEN_BYTES_A_SECOND = 1 << 30


def artifact_key(content: str | None, device: str, function: str, number: int) -> str | None:
    return content and digest(version_digest(), content, device, function, str(number))


def read_artifact(key: str | None) -> Artifact | None:
    if key is None:
        return None
    finish_writing(key)
    if (content := read(MODELS, key)) is None:
        return None
    try:
        return Artifact.parse(content, stored_weights)
    except MissingWeight:
        return None


def with_shared_weights(artifact: Artifact) -> Artifact:
    """Its weights then have digests, and none keeps the model's graph or file in memory."""
    space = WeightSpace()
    return replace(artifact, weights=[(slot, shared_weight(space, each.content)) for slot, each in artifact.weights])


def keep(source: Source, key: str | None, artifact: Artifact | None, seconds_to_spare: float = 0) -> None:
    """Write the artifact, and let go of the source's graph. Unless that is quick, it is done in the background."""
    if key is None and not source.holds_graph:
        return
    size = sum(len(weight.content) for _, weight in artifact.weights) if artifact else LARGE_BYTES
    # The model's file is copied too, and host calls may take long to spell.
    if artifact is None or artifact.graphs or 2 * size > seconds_to_spare * WRITTEN_BYTES_A_SECOND:
        return write_later(key or "", partial(_write, source, key, artifact, size >= LARGE_BYTES))
    _write(source, key, artifact, tidies=False)
    if size >= LARGE_BYTES:
        write_later("", _tidy)


def _write(source: Source, key: str | None, artifact: Artifact | None, tidies: bool) -> None:
    if key is not None and artifact is not None:
        with suppress(FerruleError):  # A host call may hold a user's callable.
            content = artifact.dump(_graph_bytes)
            for _, weight in artifact.weights:
                weight.store()
            write(MODELS, key, content)
    source.close()
    if tidies:
        _tidy()


def _tidy() -> None:
    trim(MODELS)
    release_free_memory()


def _graph_bytes(graph: Any) -> bytes:
    from ferrule.formats.native.writer import file_pieces

    return b"".join(file_pieces(graph, "a host call"))
