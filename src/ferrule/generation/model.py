"""A text model's compiled programs, which any number of conversations share."""

from __future__ import annotations

from collections.abc import Mapping
from logging import WARNING
from typing import Any

import numpy as np

from ferrule import api
from ferrule.compiler import decoder_layout as names
from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.compiler.source import Source
from ferrule.generation.cache import Cache
from ferrule.generation.folder import ModelFiles
from ferrule.generation.settings import Configuration
from ferrule.runtime.values import on_host

# Enough rows to keep the GEMMs busy, and few enough that activations and masks stay small.
CHUNK_TOKENS = 512


class Model:
    """`step` continues a cache. A merged decoder and Optimum's pair of files also have a `first`, which starts one."""

    def __init__(self, files: ModelFiles, configuration: Configuration, options: Options) -> None:
        self.options, source = options, api.open_model(files.folder.model(files.decoder))
        self.groups = names.cache_groups(source.interface, configuration.heads, configuration.head_size)
        self.encoder: Program | None = None
        self.first: Program | None = None
        has_encoder = names.ENCODED in source.interface.inputs or not all(group.grows for group in self.groups)
        if has_encoder:
            self.encoder = Program(api.open_model(files.sibling("encoder_model")), options).prepare()
        if names.BRANCH in source.interface.inputs:
            self.first = self._compile(source, is_first=True)
        elif not all(group.grows for group in self.groups) or files.decoder.startswith("decoder_with_past_model"):
            self.first = self._compile(api.open_model(files.sibling("decoder_model")), is_first=True)
        self.step = self._compile(source, in_place=options.device != "reference")
        interface = self.step.source.interface
        rows, count = interface.inputs[names.TOKENS].shape or ()
        # What continues a first step was traced with one token, so it may lack the causal mask.
        self.chunk = 1 if self.first or isinstance(count, int) else CHUNK_TOKENS
        self.takes_batches, self.pads_left = not isinstance(rows, int), bool(interface.metadata["pads_left"])
        if not self._try_step():
            self.step = self._compile(source)
            self._try_step()
        if self.step.compiler and len(self.step.source.interface.output_names) > 1:
            self.step.compiler.log(
                WARNING, f"not all of the caches of {files.decoder} grow in place, so steps copy them"
            )

    @property
    def programs(self) -> list[Program]:
        return [program for program in (self.encoder, self.first, self.step) if program]

    def _compile(self, source: Source, is_first: bool = False, in_place: bool = False) -> Program:
        return Program(source.derived("as_decoder_step", self.groups, is_first, in_place), self.options).prepare()

    def _try_step(self) -> bool:
        """Run one token, so that no later one waits for a compiler, and say whether the caches were written.

        A device may compute an `Append` in other memory, as it must if Python runs a part of the graph.
        """
        inputs = self.step.source.interface.inputs
        feeds: dict[str, Any] = {
            name: np.ones([size if isinstance(size, int) else 1 for size in type.shape or ()], type.dtype)
            for name, type in inputs.items()
            if name not in (names.LENGTH, *(group.name for group in self.groups if group.grows))
        }
        cache = Cache(self.groups, np.zeros((1, 1), np.int64), self.step.accelerator)
        cache.reserve(2)
        cache.length = 1
        for group in cache.growing:
            shape = list(cache.buffers[group.name].shape)
            shape[group.axis("length")] = 1
            cache.write(group, 1, np.full(shape, np.nan, cache.buffers[group.name].dtype))
        cache.buffers = feeds | cache.buffers
        self.vocabulary_size = self.advance(cache, np.zeros((1, 1), np.int64)).shape[-1]
        return not any(np.isnan(on_host(cache.buffers[group.name])).any() for group in cache.growing)

    def new_cache(self, padding: list[int]) -> Cache:
        return Cache(self.groups, np.array(padding, np.int64)[:, None], self.step.accelerator)

    def encode(self, feeds: Mapping[str, Any], mask: Any) -> dict[str, Any]:
        assert self.encoder is not None
        results = self.encoder.launch(feeds)
        return {names.ENCODED: results.get("last_hidden_state", next(iter(results.values()))), names.ENCODER_MASK: mask}

    def read(self, cache: Cache, tokens: Any, encoded: Mapping[str, Any]) -> Any:
        """Add a prompt of [rows, tokens] to the cache, and return the logits for what follows it."""
        cache.reserve(cache.length + tokens.shape[1])
        cache.buffers |= _taken_by(self.step, encoded)
        if self.first is None or cache.length:
            for start in range(0, tokens.shape[1], self.chunk):
                logits = self.advance(cache, tokens[:, start : start + self.chunk])
            return logits
        feeds = {names.TOKENS: tokens, names.PADDING: cache.buffers[names.PADDING], **_taken_by(self.first, encoded)}
        results = self.first.launch(feeds)
        for group in self.groups:
            if group.grows:
                cache.write(group, 0, results[group.name])
            else:
                cache.buffers[group.name] = results[group.name]
        cache.length = tokens.shape[1]
        return on_host(results["logits"])

    def advance(self, cache: Cache, tokens: Any) -> Any:
        length = cache.length
        if (end := length + tokens.shape[1]) > cache.capacity:
            cache.reserve(end)
        feeds = {names.TOKENS: tokens, names.LENGTH: np.empty((length, 0), np.uint8), **cache.buffers}
        results = self.step.launch(feeds)
        logits = on_host(results.pop("logits"))
        for group in cache.growing:
            if group.name in results:
                cache.write(group, length, results[group.name])
        cache.length = end
        return logits


def _taken_by(program: Program, encoded: Mapping[str, Any]) -> dict[str, Any]:
    inputs = program.source.interface.inputs
    taken = {name: value for name, value in encoded.items() if name in inputs}
    if names.ENCODER_MASK in taken:
        mask = taken[names.ENCODER_MASK]
        mask = np.ones(encoded[names.ENCODED].shape[:2]) if mask is None else mask
        taken[names.ENCODER_MASK] = mask.astype(inputs[names.ENCODER_MASK].dtype)
    return taken
