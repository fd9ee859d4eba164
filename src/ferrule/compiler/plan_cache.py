"""Compiled variants kept for the next process, which then runs no pass and packs no weight.

Large arrays are stored by their content, so variants and programs that pack a weight alike share it: on disk, and in
memory. A variant that hands on to host ops or a later stage holds parts of the graph, and is not kept.
"""

from __future__ import annotations

import io
import math
import pickle
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.cache import MODELS, digest, open_entry, read, read_through, remove, write, write_entry
from ferrule.compiler.signature import Observation, Signature
from ferrule.compiler.source import Source
from ferrule.compiler.specialize import NeedsInputValues
from ferrule.compiler.stage import Stage, Variant, Workshop, substituted
from ferrule.ir import Array, DType, Graph, Output, TensorType
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Size, Symbol, example
from ferrule.runtime.arenas import WeightSpace
from ferrule.runtime.system import release_free_memory

# Smaller arrays stay inside their plan.
_LEAST_SHARED_BYTES = 32 << 10

_in_memory: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


class _MissingWeight(Exception):
    pass


class _Writer(pickle.Pickler):
    def persistent_id(self, item: Any) -> tuple[str, DType, tuple[int, ...]] | None:
        if type(item) is not np.ndarray or item.nbytes < _LEAST_SHARED_BYTES or item.dtype.hasobject:
            return None
        content = np.ascontiguousarray(item).reshape(-1).view(np.uint8).data
        if file := open_entry(MODELS, key := digest(content)):
            file.close()
        else:
            write_entry(MODELS, key, [content])
        return key, item.dtype, item.shape


class _Reader(pickle.Unpickler):
    def __init__(self, stored: bytes) -> None:
        super().__init__(io.BytesIO(stored))
        self.space = WeightSpace()

    def persistent_load(self, name: tuple[str, DType, tuple[int, ...]]) -> Array:
        key, dtype, shape = name
        if (content := _in_memory.get(key)) is None:
            content = _in_memory[key] = self._read(key, math.prod(shape) * dtype.itemsize)
        return np.frombuffer(content.data, dtype).reshape(shape)  # The buffer keeps `content` itself alive.

    def _read(self, key: str, size: int) -> Array:
        if file := open_entry(MODELS, key):
            content = self.space.zeros((size,), np.dtype(np.uint8))
            with suppress(OSError), file:
                if read_through(file, content.data) == key:
                    return content
            remove(MODELS, key)
        raise _MissingWeight


class CachedStage(Stage):
    """The first stage of a program whose source has a key."""

    def __init__(self, workshop: Workshop, source: Source) -> None:
        super().__init__(workshop, [], list(source.inputs.values()), [])
        self.source = source
        self.graph: Graph | None = None

    def _compile(self, signature: Signature, inputs: list[Output], sizes: dict[Symbol, Size]) -> Variant:
        key = self._plan_key(signature)
        if (variant := self._restore(key, signature, inputs)) is not None:
            return variant
        variant = self._compile_graph(key, signature, inputs, sizes)
        if variant.host_steps or variant.following:
            return variant
        stored = io.BytesIO()
        _Writer(stored, 5).dump(replace(variant, executable=variant.executable and variant.executable.saved()))
        if not write(MODELS, key, stored.getvalue()):
            return variant
        # Reading it back shares its weights with other variants, and leaves nothing that points into the graph.
        self.graph = None
        del variant
        release_free_memory()
        return self._restore(key, signature, inputs) or self._compile_graph(key, signature, inputs, sizes)

    def _plan_key(self, signature: Signature) -> str:
        def pattern(each: Signature) -> str:
            return repr((each.form, each.sizes))

        # Variants that differ only in their guards are told apart by the order in which they were needed.
        earlier = sum(pattern(variant.signature) == pattern(signature) for variant in self.variants)
        return digest(str(self.source.key), self.workshop.device.identity, pattern(signature), str(earlier))

    def _compile_graph(
        self, key: str, signature: Signature, inputs: list[Output], sizes: dict[Symbol, Size]
    ) -> Variant:
        graph = self.graph = self.graph or self.source.open()
        own_sizes: dict[Symbol, Size] = {}
        for stand_in, value in zip(self.inputs, graph.inputs.values(), strict=True):
            if isinstance(stand_in.type, TensorType):
                bind_symbols(value.type, substituted(stand_in.type, sizes), own_sizes)
        try:
            return Stage.of(self.workshop, graph)._compile(signature, inputs, own_sizes)
        except NeedsInputValues as need:
            write(MODELS, key, pickle.dumps([index for index, value in enumerate(inputs) if value in need.inputs]))
            raise

    def _restore(self, key: str, signature: Signature, inputs: Sequence[Output]) -> Variant | None:
        if (stored := read(MODELS, key)) is None:
            return None
        try:
            variant = _Reader(stored).load()
        except _MissingWeight:
            return None
        if isinstance(variant, list):
            raise NeedsInputValues(inputs[index] for index in variant)
        if variant.signature.match(Observation(signature.form, tuple(map(example, signature.sizes)))) is None:
            return None
        if variant.executable is not None:
            variant.executable = self.workshop.device.restore(variant.executable)
            if variant.executable is None:
                return None
        self.source.close()
        return variant
