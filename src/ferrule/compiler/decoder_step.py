"""From an exported decoder to one step of generation.

A step takes new tokens, each row's count of padding on the left, and the stacked caches. It works out its own mask
and positions, writes into the caches, and gives the logits of the last position.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ferrule import ops
from ferrule.compiler import decoder_layout as names
from ferrule.compiler.decoder_layout import CacheGroup
from ferrule.compiler.inlining import inline
from ferrule.errors import UnsupportedError
from ferrule.ir import Graph, Output, Parameter, Size, TensorType, parameter
from ferrule.ir.sizes import fresh_symbol
from ferrule.ops.sources import Constant
from ferrule.ops.state import Append, UpdateCache
from ferrule.runtime.values import dtype_named


def as_decoder_step(graph: Graph, groups: Sequence[CacheGroup], is_first: bool, in_place: bool) -> Graph:
    """The step that `is_first` reads no cache. Caches that are not written in place come back as their new entries.

    Those outputs are named after the groups. The metadata says whether rows may be padded on the left.
    """
    declared = next(graph.inputs[name] for name in names.TOKEN_NAMES if name in graph.inputs)
    batch, count = _size(declared.shape[0], "batch"), _size(declared.shape[1], "tokens")
    length, capacity, source = 0 if is_first else fresh_symbol("past"), fresh_symbol("capacity"), fresh_symbol("source")
    tokens, padding = parameter(names.TOKENS, np.int64, (batch, count)), parameter(names.PADDING, np.int64, (batch, 1))
    inputs = [tokens, padding] + ([] if is_first else [parameter(names.LENGTH, np.uint8, (length, 0))])
    places = ops.iota(count) + length
    given = {
        **dict.fromkeys(names.TOKEN_NAMES, tokens),
        **dict.fromkeys(names.MASK_NAMES, ops.less_equal(padding, ops.iota(length + count))),
        names.POSITIONS: ops.maximum(places - padding, 0),
        names.CACHE_POSITIONS: places,
    }
    for name, value in graph.inputs.items():
        assert isinstance(value.op, Parameter)
        if name in (names.ENCODED, names.ENCODER_MASK):
            shape = (batch, source if not isinstance(value.shape[1], int) else value.shape[1], *value.shape[2:])
            inputs.append(given.setdefault(name, parameter(name, value.dtype, shape)))
        elif name == names.BRANCH or name in names.KEPT_LOGITS_NAMES:
            given[name] = ops.constant(np.full([1] * value.rank, name != names.BRANCH or not is_first, value.dtype))
        elif name not in given and value.op.default is not None:
            given[name] = Constant(value.op.default)()

    buffers: dict[str, Output] = {}
    for group in groups:
        sizes = {"batch": batch, "length": 0 if is_first else capacity if group.grows else source}
        shape, dtype = tuple(sizes[n] if isinstance(n, str) else n for n in group.shape), dtype_named(group.dtype_name)
        if is_first:
            given |= {name: ops.full(shape, 0, dtype) for name, _ in group.links}
            continue
        inputs.append(stack := parameter(group.name, dtype, (len(group.links), *shape)))
        for number, (name, _) in enumerate(group.links):
            buffers[name] = buffer = stack[number]
            given[name] = ops.narrow(buffer, group.axis("length") - 1, 0, length) if group.grows else buffer

    arguments = [ops.cast(given[name], value.dtype) for name, value in graph.inputs.items()]
    results = dict(zip(graph.output_names, inline(graph, arguments), strict=True))
    presents = [output for group in groups if group.grows or is_first for _, output in group.links]
    for name in ["logits", *presents]:
        if name not in results or not isinstance(results[name].type, TensorType):
            raise UnsupportedError(f"the decoder has no output {name!r} of a known rank; export it with one")
    # GroupQueryAttention counts the mask's ones, and takes them to come first.
    pads_left = not any(isinstance(results[name].op, UpdateCache) for name in presents)
    pads_left &= names.POSITIONS in graph.inputs and any(name in graph.inputs for name in names.MASK_NAMES)

    outputs, kept = {}, []
    for group in groups:
        if is_first:
            outputs[group.name] = ops.stack([results[output] for _, output in group.links])
        elif group.grows:
            axis, entries, is_written = group.axis("length") - 1, [], in_place
            for name, output in group.links:
                present = results[output]
                appends = _appends(present, given[name], buffers[name], axis, length)
                for joined, appended in appends:
                    for reader in joined.consumers:
                        reader.node.connect(reader.index, appended)
                    kept.append(appended)
                is_written &= bool(appends)
                entries.append(
                    appends[0][1].node.sources[1] if len(appends) == 1 else ops.narrow(present, axis, length, count)
                )
            if not is_written:
                outputs[group.name] = ops.stack(entries)
    logits = results["logits"]
    logits = ops.narrow(logits, 1, logits.shape[1] - 1, 1) if logits.rank == 3 else logits
    logits = ops.cast(ops.reshape(logits, (batch, logits.shape[-1])), np.float32)
    # The copy works types out again, which `connect` does not.
    return Graph(inputs, {"logits": logits, **outputs}, graph.name, {"pads_left": pads_left}).copy()


def _size(declared: Size, name: str) -> Size:
    return declared if isinstance(declared, int) else fresh_symbol(name)


def _appends(present: Output, past: Output, buffer: Output, axis: int, length: Size) -> list[tuple[Output, Output]]:
    """The values that join `past` to what is new, each with an `Append` to do so. Empty unless they make `present`."""
    op, sources = present.op, present.node.sources
    if isinstance(op, ops.Concat) and op.axis == 0 < axis and len(sources) == past.shape[0]:
        # Keys and values in one tensor.
        found = []
        for number, source in enumerate(sources):
            part = source.node.sources[0] if isinstance(source.op, ops.Reshape) else source
            if not part.node.sources or not _is_entry(part.node.sources[0], past, number):
                return []
            if not (appends := _appends(part, part.node.sources[0], buffer[number], axis - 1, length)):
                return []
            found += appends
        return found
    if isinstance(op, ops.Concat) and op.axis == axis and len(sources) > 1 and sources[0] == past:
        return [(present, Append(axis, length)(buffer, ops.concat(sources[1:], axis)))]
    if isinstance(op, UpdateCache) and axis == 2 and sources[0] == past:
        # No row is padded in such a model, so each starts where the past ends.
        return [(present, Append(axis, length)(buffer, sources[1]))]
    return []


def _is_entry(x: Output, whole: Output, number: int) -> bool:
    """Whether `x` is `whole[number]`."""
    if not isinstance(x.op, ops.Reshape) or x.shape != whole.shape[1:]:
        return False
    cut = x.node.sources[0]
    return cut.op == ops.Slice(0, number, 1) and bool(cut.node.sources[0] == whole)
