"""Deferred and host ops as ONNX ops, chosen by the stored name of the function that they hand their work to."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from ferrule import ops
from ferrule.formats.native.vocabulary import word_for
from ferrule.formats.onnx.element_types import NUMBERS
from ferrule.formats.onnx.export.arithmetic import usual_type
from ferrule.formats.onnx.export.foreign import foreign_node
from ferrule.formats.onnx.export.scope import AnyExporter, Exporter, Inexpressible, Scope, Written, exports
from ferrule.formats.onnx.export.trees import predict
from ferrule.formats.onnx.forest import Forest
from ferrule.formats.onnx.importer import Application
from ferrule.ir import DType, Output
from ferrule.ir.node import ancestors
from ferrule.ir.sizes import fixed
from ferrule.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, STRING
from ferrule.ops.builders.resampling import Resampling
from ferrule.ops.elementwise import Elementwise
from ferrule.ops.host_ops import as_partial
from ferrule.ops.opaque import Deferred, Host, If, ImpureHost, Loop
from ferrule.ops.random import UINT64, Keys, keys_of

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 4
# Each takes the scope, and then what the function itself takes.
_FUNCTIONS: dict[str, Exporter] = {}
_SAME_INPUTS = {
    "determinant": "Det",
    "loop.empty_as": "Identity",
    "optional.element": "OptionalGetElement",
    "optional.has_element": "OptionalHasElement",
    "sequence.at": "SequenceAt",
    "sequence.erase": "SequenceErase",
    "sequence.insert": "SequenceInsert",
    "sequence.length": "SequenceLength",
    "text.concatenate": "StringConcat",
    "decode_image": "ImageDecoder",
}


def _function(name: str) -> Callable[[AnyExporter], AnyExporter]:
    return lambda exporter: _FUNCTIONS.setdefault(name, exporter)  # type: ignore[return-value]


@exports(Deferred, Host, ImpureHost)
def opaque(scope: Scope, op: Deferred | Host, *inputs: Output) -> Written | Sequence[Written]:
    function: Any = op.expand if isinstance(op, Deferred) else op.function
    if isinstance(function, Application):
        return foreign_node(scope, function, inputs)
    if isinstance(function, Keys):
        seed = None if function.seed is None else float(function.seed)
        key = scope.emit("RandomUniform", shape=[1], dtype=NUMBERS[FLOAT64], high=2.0**53, seed=seed)
        return scope.cast(scope.emit("Squeeze", key), UINT64)
    bound = as_partial(function)
    name = (word_for(bound.func) or ("", 0))[0]
    if name in _SAME_INPUTS:
        return scope.emit(_SAME_INPUTS[name], *inputs, **bound.keywords)
    if name not in _FUNCTIONS:
        if isinstance(op, Deferred):
            raise Inexpressible("it waits for a rank or a setting that shows only at run time")
        raise Inexpressible("it runs in Python, in a form that no ONNX op has")
    return _FUNCTIONS[name](scope, *bound.args, *inputs, **bound.keywords)


@_function("forest.predict")
def _predict(scope: Scope, forest: Forest, x: Output) -> list[Output]:
    return predict(forest, x)


@_function("nd4j.assert")
def _assert(scope: Scope, name: str, condition: Output) -> str:
    """ONNX has no assertion, but an index that is out of range is an error."""
    held = scope.emit("ReduceMin", scope.cast(scope.emit("Cast", condition, to=NUMBERS[BOOL]), INT32), keepdims=0)
    return scope.emit("Gather", scope.constant([True], BOOL), scope.emit("Sub", scope.constant(1, INT32), held))


@_function("count_up")
def _count_up(scope: Scope, count: Output) -> str:
    return scope.emit("Range", scope.constant(0), ops.reshape(count, []), scope.constant(1))


@_function("dropout")
def _dropout(scope: Scope, x: Output, key: Output, training: Output, ratio: Output) -> list[str]:
    seed = keys.seed if (keys := keys_of(key)) else None
    return scope.emit_many("Dropout", 2, x, ratio, training, seed=None if seed is None else int(seed))


@_function("first")
def _first(scope: Scope, x: Output, count: Output) -> str:
    return scope.emit("Slice", x, scope.constant([0]), ops.reshape(count, [1]), scope.constant([0]))


@_function("split")
def _split_by(scope: Scope, x: Output, counts: Output) -> list[str]:
    return scope.emit_many("Split", fixed(counts.shape[0]), x, ops.cast(counts, INT64))


@_function("reshape")
def _reshape(scope: Scope, x: Output, shape: Output) -> str:
    return scope.emit("Reshape", x, ops.cast(shape, INT64), allowzero=1)


@_function("as_scalar")
def _as_scalar(scope: Scope, x: Output) -> str:
    return scope.emit("Reshape", x, scope.constant([]))


@_function("scan.pad")
def _padded_like(scope: Scope, stack: Output, like: Output) -> str:
    missing = scope.emit("Sub", scope.emit("Shape", like, end=1), scope.emit("Shape", stack, end=1))
    zero = scope.constant([0])
    return scope.emit("Pad", stack, scope.emit("Concat", zero, missing, axis=0), "", zero)


@_function("resize")
def _resize(
    scope: Scope, how: Resampling, axes: Sequence[int], x: Output, scales: Output, plan: Output, *regions: Output
) -> str:
    settings: dict[str, Any] = {
        "mode": how.mode,
        "coordinate_transformation_mode": how.transform,
        "nearest_mode": how.rounding,
        "cubic_coeff_a": how.cubic_coefficient,
        "exclude_outside": int(how.exclude_outside),
        "antialias": int(how.antialias),
        "extrapolation_value": how.extrapolation,
        "axes": list(axes),
    }
    # Given scales, Resize rounds sizes down. A plan that adds a half first rounds them to the nearest.
    floors = (node for node in ancestors([plan.node], {scales.node, x.node}) if node.op == Elementwise("floor"))
    if any(node.sources[0].op == Elementwise("add") for node in floors):
        raise Inexpressible("it keeps an aspect ratio, with sizes that are known only at run time")
    if how.transform == "tf_half_pixel_for_nn" or how.rounding not in (
        "round_prefer_floor",
        "round_prefer_ceil",
        "floor",
        "ceil",
    ):
        raise Inexpressible("it places samples as only old opsets do")
    return scope.emit("Resize", x, ops.reshape(regions[0], [-1]) if regions else "", scales, **settings)


@_function("suppress_boxes")
def _suppress(scope: Scope, low: Output, high: Output, scores: Output, *settings: Output) -> str:
    boxes = ops.cast(ops.concat([low, high], -1), FLOAT32)
    return scope.emit("NonMaxSuppression", boxes, scores, *(ops.reshape(value, [1]) for value in settings))


@_function("distinct_rows")
def _distinct_rows(scope: Scope, ascending: bool, rows: Output) -> list[str]:
    return scope.emit_many("Unique", 4, ops.cast(rows, usual_type(rows.dtype)), axis=0, sorted=int(ascending))[1:]


@_function("sequence.of")
def _sequence_of(scope: Scope, *items: Output) -> str:
    if items:
        return scope.emit("SequenceConstruct", *items)
    return scope.emit("SequenceEmpty", dtype=NUMBERS[_later_item_type(scope, scope.node.output())])


def _later_item_type(scope: Scope, sequence: Output) -> DType:
    """ONNX wants an empty sequence's element type. It is that of whatever is put into it."""
    waiting, seen = [sequence], {sequence}
    while waiting:
        for reader in waiting.pop().consumers:
            node, following = reader.node, reader.node.outputs
            if node.op.name == "SequenceInsert" and (dtype := node.sources[1].type.dtype) is not None:
                return dtype
            if node in scope.model.item_types:
                return scope.model.item_types[node]
            if isinstance(node.op, If | Loop):
                index = reader.index - isinstance(node.op, If)
                following += [list(region.inputs.values())[index] for region in node.op.regions]
            following = [value for value in following if value not in seen and not hasattr(value.type, "shape")]
            waiting += following
            seen.update(following)
    return FLOAT32


@_function("sequence.concatenate")
def _concatenate(scope: Scope, sequence: Output, *, axis: int, new_axis: bool) -> str:
    return scope.emit("ConcatFromSequence", sequence, axis=axis, new_axis=int(new_axis))


@_function("sequence.split")
def _split(scope: Scope, *inputs: Output, axis: int, keep: bool) -> str:
    return scope.emit("SplitToSequence", *inputs, axis=axis, keepdims=int(keep))


@_function("sequence.common_length")
def _common_length(scope: Scope, first: Output, *others: Output) -> str:
    return scope.emit("SequenceLength", first)


@_function("sequence.item_or_tensor")
def _item_or_tensor(scope: Scope, value: Output, position: Output) -> Written:
    kind = getattr(value.type, "kind", "tensor")
    if kind not in ("tensor", "sequence"):
        raise Inexpressible("whether its input is a sequence shows only at run time")
    return value if kind == "tensor" else scope.emit("SequenceAt", value, position)


@_function("text.spell")
def _spell(scope: Scope, x: Output) -> str:
    return scope.cast(x, STRING)


@_function("text.parse")
def _parse(scope: Scope, dtype: DType, x: Output) -> str:
    return scope.cast(x, dtype)


@_function("text.split")
def _split_text(scope: Scope, x: Output, *, delimiter: str, most: int) -> list[str]:
    return scope.emit_many("StringSplit", 2, x, delimiter=delimiter or None, maxsplit=most if most >= 0 else None)


@_function("text.match")
def _match(scope: Scope, x: Output, *, pattern: re.Pattern[str]) -> str:
    return scope.emit("RegexFullMatch", x, pattern=pattern.pattern)


@_function("text.normalize")
def _normalize(scope: Scope, x: Output, *, stopwords: frozenset[str], fold: Any, change: Any) -> str:
    action, words = {str: "NONE", str.lower: "LOWER", str.upper: "UPPER"}[change], sorted(stopwords) or None
    return scope.emit(
        "StringNormalizer", x, case_change_action=action, is_case_sensitive=int(fold is str), stopwords=words
    )


@_function("text.count_grams")
def _count_grams(
    scope: Scope, x: Output, *, columns: dict[tuple[Any, ...], int], width: int, lengths: Sequence[int], skips: int
) -> str:
    if not lengths or max(columns.values()) + 1 != width:
        raise Inexpressible("it counts nothing in some of its columns")
    grams = sorted(columns, key=len)
    starts = [sum(len(gram) for gram in grams if len(gram) < length) for length in range(1, len(grams[-1]) + 1)]
    pool: dict[str, Any] = {"pool_strings" if x.dtype == STRING else "pool_int64s": [i for g in grams for i in g]}
    settings = {"min_gram_length": lengths[0], "max_gram_length": lengths[-1], "max_skip_count": skips, **pool}
    indexes = [columns[gram] for gram in grams]
    return scope.emit("TfIdfVectorizer", x, mode="TF", ngram_counts=starts, ngram_indexes=indexes, **settings)


def _machine_learning(scope: Scope, op_type: str, x: Output, **attributes: Any) -> str:
    scope.model.opsets.setdefault(ML_DOMAIN, ML_OPSET)
    return scope.emit(op_type, x, domain=ML_DOMAIN, **attributes)


@_function("look_up")
def _look_up(scope: Scope, x: Output, *, table: dict[Any, Any], default: Any, dtype: DType) -> str:
    if default is None or scope.model.opsets.get(ML_DOMAIN, ML_OPSET) < ML_OPSET:
        raise Inexpressible("LabelEncoder cannot refuse an unknown category, and needs opset 4 of ai.onnx.ml")
    keys = np.array([np.nan if key is None else key for key in table], x.dtype)
    parts = {"keys": keys, "values": np.array([*table.values()], dtype), "default": np.array([default], dtype)}
    tensors = {f"{name}_tensor": numpy_helper.from_array(array) for name, array in parts.items()}
    return _machine_learning(scope, "LabelEncoder", x, **tensors)


@_function("map.zip")
def _zip(scope: Scope, scores: Output, *, labels: list[Any]) -> str:
    name = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    return _machine_learning(scope, "ZipMap", scores, **{name: labels})


@_function("map.values")
def _values(scope: Scope, mapping: Output, *, keys: list[Any], dtype: DType) -> str:
    name = "string_vocabulary" if isinstance(keys[0], str) else "int64_vocabulary"
    return _machine_learning(scope, "DictVectorizer", mapping, **{name: keys})
