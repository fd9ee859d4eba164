"""Seeded inputs for a model, chosen so that real models accept them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.ir import Array, DType, Graph, Output, Size, TensorType
from ferrule.ir.sizes import as_symbol
from ferrule.ir.types import STRING, highest, is_float, is_integer
from ferrule.ops import Broadcast, Cast, Concat, Gather, Reshape, Slice, Transpose

IMAGE_SIZE = 224
LENGTH = 128
DEFAULT_SIZES = (
    f"1 for a batch, 3 for channels, 0 for a cache's past, {IMAGE_SIZE} for an image's sides and {LENGTH} for the rest"
)

Sizes = tuple[int, ...]


def required_inputs(graph: Graph) -> dict[str, Output]:
    """The inputs that have no stored value and are not optional."""
    return {
        name: value
        for name, value in graph.inputs.items()
        if getattr(value.op, "default", None) is None and getattr(value.type, "kind", None) != "optional"
    }


def complete_feeds(graph: Graph, given: Mapping[str, Any], shapes: Sequence[str], seed: int) -> dict[str, Any]:
    """`given`, and a random tensor for each other input. `shapes` holds `SIZES`, `INPUT=SIZES` or `SIZE_NAME=SIZE`."""
    wanted = {name: value for name, value in required_inputs(graph).items() if name not in given}
    chosen, named = _requested(wanted, shapes)
    # Inputs that share a size's name follow the one whose shape is known.
    for name, shape in (chosen | {n: v.shape for n, v in given.items() if isinstance(v, np.ndarray)}).items():
        for label, size in zip(_labels(graph.inputs[name]), shape, strict=False):
            if label:
                named.setdefault(label, size)
    feeds, generator = dict(given), np.random.default_rng(seed)
    for name, value in wanted.items():
        is_tensor = getattr(value.type, "kind", "tensor") == "tensor"
        if not is_tensor or value.type.dtype is None or not (isinstance(value.type, TensorType) or name in chosen):
            remedy = f"--input {name}=... or --shape {name}=..." if is_tensor else f"--input {name}=..."
            raise FeedError(f"input {name!r} is {value.type}, which is too little to make one up; give {remedy}")
        shape = chosen[name] if name in chosen else _default_shape(value, named)
        TensorType(value.dtype, shape)  # Refuses an absurd size before NumPy tries to fill it.
        feeds[name] = np.array(_elements(name.lower(), value, shape, feeds, generator)).astype(value.dtype)
    return feeds


def fixed_shapes(graph: Graph, shapes: Sequence[str]) -> dict[str, Sequence[int | str]]:
    """What `shapes`, spelt as for `complete_feeds`, say of each input. A string is a size that stays open."""
    inputs = required_inputs(graph)
    chosen, named = _requested(inputs, shapes)
    partly = {name: _labels(value) for name, value in inputs.items() if named.keys() & _labels(value)}
    return {**{name: [named.get(label, label) for label in labels] for name, labels in partly.items()}, **chosen}


def _requested(inputs: Mapping[str, Output], shapes: Sequence[str]) -> tuple[dict[str, Sizes], dict[str, int]]:
    chosen: dict[str, Sizes] = {}
    named: dict[str, int] = {}
    labels = {label for value in inputs.values() for label in _labels(value) if label}
    declared = ", ".join(f"{name} {value.type}" for name, value in list(inputs.items())[:8]) or "none"
    for text in shapes:
        name, _, spelt = text.rpartition("=")
        name = name if name in inputs or name in labels else name.strip()
        if (shape := _parsed_shape(spelt)) is None:
            raise FeedError(f"--shape {text} is not a shape; write it as 1x3x224x224 or 1,3,224,224")
        if name in inputs:
            chosen[name] = shape
        elif name in labels and len(shape) == 1:
            named[name] = shape[0]
        elif not name and (fitting := [other for other, value in inputs.items() if _fits(value, shape)]):
            chosen = dict.fromkeys(fitting, shape) | chosen
        else:
            raise FeedError(f"--shape {text} fits no input or size; the inputs still to be made are: {declared}")
    return chosen, named


def _parsed_shape(text: str) -> Sizes | None:
    """Sizes as people type them, or as ferrule, NumPy and PyTorch print them."""
    text = text.strip()
    enclosed = re.fullmatch(r"(?:[a-z]\w*)?\[(.*)\]|(?:torch\.Size)?\(\[(.*)\]\)|\((.*)\)", text)
    if enclosed and not (text := "".join(enclosed.groups("")).strip()):
        return ()
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN}*,]\s*|\s+", text.removesuffix(",").rstrip())
    return tuple(map(int, sizes)) if all(re.fullmatch("[0-9]{1,18}", size) for size in sizes) else None


def _fits(value: Output, shape: Sizes) -> bool:
    if not isinstance(value.type, TensorType):
        return True
    pairs = zip(value.shape, shape, strict=False)
    return value.rank == len(shape) and all(not isinstance(declared, int) or declared == n for declared, n in pairs)


def _label(size: Size) -> str:
    """The size's name, or "" if it has none that could link it to another."""
    symbol = as_symbol(size)
    return symbol.name if symbol and re.search(r"\w", symbol.name) else ""


def _labels(value: Output) -> list[str]:
    return list(map(_label, value.shape)) if isinstance(value.type, TensorType) else []


def _default_shape(value: Output, named: dict[str, int]) -> Sizes:
    shape = []
    for axis, size in enumerate(value.shape):
        if isinstance(size, int):
            shape.append(size)
        else:
            default = _default_size((label := _label(size)).lower(), axis, value.rank)
            shape.append(named.setdefault(label, default) if label else default)
    return tuple(shape)


def _default_size(label: str, axis: int, rank: int) -> int:
    if "batch" in label or (axis == 0 and rank > 1):
        return 1
    if "channel" in label:
        return 3
    if "past" in label and "+" not in label:
        return 0
    return IMAGE_SIZE if rank == 4 and "seq" not in label else LENGTH


def _elements(
    name: str, value: Output, shape: Sizes, earlier: Mapping[str, Any], generator: np.random.Generator
) -> Any:
    dtype: DType = value.dtype
    if dtype == STRING:
        return generator.choice(["alpha", "beta", "gamma"], shape).astype(STRING)
    if "mask" in name:
        return np.ones(shape)
    if is_float(dtype) or dtype.kind == "c":
        return generator.random(shape)
    if not is_integer(dtype):
        return generator.integers(0, 2, shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if "len" in name:
        rows = (feed for feed in earlier.values() if isinstance(feed, np.ndarray) and feed.ndim > 1)
        return np.full(shape, next((feed.shape[1] for feed in rows), 1))
    limit = _table_rows(value) or (256 if dtype == np.uint8 else 2)
    indices: Array = generator.integers(0, min(limit - 1, highest(dtype)), shape, endpoint=True)
    return indices


def _table_rows(indices: Output) -> int | None:
    """The rows of the smallest table that these integers select from, if any."""
    rows, seen, stack = [], {indices}, [indices]
    while stack:
        for reader in stack.pop().consumers:
            node = reader.node
            if isinstance(node.op, Gather) and reader.index:
                rows.append(node.sources[0].shape[node.op.axis + reader.index - 1])
            elif (
                isinstance(node.op, Cast | Reshape | Transpose | Broadcast | Slice | Concat)
                and node.output() not in seen
            ):
                seen.add(node.output())
                stack.append(node.output())
    return min((size if isinstance(size, int) else 1 for size in rows), default=None)
