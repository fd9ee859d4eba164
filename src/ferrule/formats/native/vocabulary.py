"""Everything that a file may name, and where it is in the code today. A file can reach nothing else.

A stored name is a promise. Code may move, if its row follows. If its attributes or its meaning change, add a row with
the next version, and point the old row at a function that takes the old attributes and gives the new thing.
"""

from __future__ import annotations

from functools import cache, reduce
from importlib import import_module
from typing import Any

# A name and a version.
Word = tuple[str, int]
# A module, and a path of attributes in it.
Place = tuple[str, str]


def _rows(module: str, names: str, version: int = 1) -> dict[Word, Place]:
    """Each name is `stored=attribute`, or one word if those are the same."""
    module = module if module == "builtins" else f"ferrule.{module}"
    return {(name.split("=")[0], version): (module, name.split("=")[-1]) for name in names.split()}


_ONNX = "formats.onnx.entries"

# These are called with the stored attributes.
RECORDS: dict[Word, Place] = {
    **_rows("ir.graph", "Parameter Result"),
    **_rows("ir.types", "OpaqueType TensorType"),
    **_rows("ops.derivatives", "ConvWeightGradient PoolWinners StopGradient Unpool"),
    **_rows("ops.dynamic", "TrueFirst"),
    **_rows("ops.elementwise", "Bitcast Cast Elementwise RelaxedCast"),
    **_rows("ops.indexing", "Gather Scatter"),
    **_rows("ops.layers", "Attention CappedAttention Gelu LogSoftmax MaskedAttention Normalize Softmax"),
    **_rows("ops.movement", "Broadcast Concat Reshape Slice Transpose"),
    **_rows("ops.opaque", "Deferred Host If ImpureHost Loop"),
    **_rows("ops.placement", "ConcatAt Reorg Requantize"),
    **_rows("ops.products", "MatMul"),
    **_rows("ops.quantization", "BlockProduct Dequantize IntegerBlockProduct Quantize"),
    **_rows("ops.random", "RandomKeys=Keys"),
    **_rows("ops.recurrence", "Cell=GraphCell Recurrence"),
    **_rows("ops.reduction", "ArgSort Cumulative Reduce"),
    **_rows("ops.sources", "Constant Iota ShapeOf Sizes"),
    **_rows("ops.sparse", "Propagate"),
    **_rows("ops.state", "Append UpdateCache"),
    **_rows("ops.training", "AttentionGradient BatchNormalize CrossEntropy GeluGradient NormalizeGradient Variance"),
    **_rows("ops.training", "Recompute Swish SwishGradient"),
    **_rows("ops.windows", "Conv ConvTranspose Pool"),
    **_rows("formats.native.records", "Partial=bound_function Range=number_range"),
    **_rows("formats.onnx.forest", "Forest"),
    **_rows("ops.host_ops", "HostCall"),
    **_rows("formats.onnx.importer", "ForeignNode=Application OnnxContext=Context"),
    **_rows(
        "formats.onnx.records",
        "OnnxFunction=FunctionRecord OnnxGraph=GraphRecord OnnxNode=NodeRecord OnnxReference=Reference "
        "OnnxType=Declared",
    ),
    **_rows("ops.builders.resampling", "Resampling"),
    **_rows(f"{_ONNX}.text", "Pattern=_regex"),
}

# What deferred and host ops hand their work to. They only compute: none reads a file or starts anything.
FUNCTIONS: dict[Word, Place] = {
    **_rows("builtins", "text.keep=str text.lower=str.lower text.upper=str.upper"),
    **_rows("ops.dynamic", "count_up=_count_up first=_first once_ranked reshape=_reshape_to split=_split_by"),
    **_rows("formats.onnx.forest", "forest.predict=Forest.predict"),
    **_rows("formats.samediff.operations", "nd4j.operation=build_operation"),
    **_rows("formats.samediff.entries.flow_ops", "nd4j.assert=check_assertion nd4j.refuse_merge=refuse_merge"),
    **_rows("formats.samediff.entries.tensor_arrays", "nd4j.list_operation=run_list_operation"),
    **_rows(f"{_ONNX}.casts", "text.parse=_parse text.spell=_spell"),
    **_rows(
        f"{_ONNX}.containers",
        """sequence.at=_at sequence.common_length=_common_length sequence.concatenate=_concatenated
        sequence.erase=_erased sequence.insert=_inserted sequence.item_or_tensor=_item_or_tensor
        sequence.length=_length sequence.of=_as_list sequence.split=_split
        optional.element=_element optional.has_element=_has_element optional.nothing=_nothing""",
    ),
    **_rows(
        f"{_ONNX}.control", "as_scalar=_as_scalar loop.empty_as=_empty_as scan.pad=_padded_like scan.place=_placed"
    ),
    **_rows(f"{_ONNX}.contrib.hashing", "text.murmur_hash=_hashed_texts"),
    **_rows(f"{_ONNX}.detection", "suppress_boxes=_suppress"),
    **_rows(
        f"{_ONNX}.ml.features",
        "look_up=_looked_up map.cast=_cast_values map.values=_values_of map.zip=_zipped",
    ),
    **_rows(f"{_ONNX}.losses", "dropout=_dropped"),
    **_rows(f"{_ONNX}.ml.linear", "couple_classes=_coupled"),
    **_rows(f"{_ONNX}.products", "determinant=_determinants"),
    **_rows(
        f"{_ONNX}.random",
        """random.bernoulli=_bernoulli random.draw=_expand random.like=_like random.multinomial=_multinomial
        random.normal=_normal random.uniform=_uniform""",
    ),
    **_rows(f"{_ONNX}.resize", "resize=_resize_as_planned"),
    **_rows(
        f"{_ONNX}.text",
        """decode_image=_decoded text.concatenate=_concatenated text.count_grams=_counts text.match=_matches
        text.normalize=_normalized text.split=_split text.tokenize=_tokens""",
    ),
    **_rows(f"{_ONNX}.unique", "distinct_rows=_distinct_rows"),
}

_WORDS = {place: word for word, place in sorted({**RECORDS, **FUNCTIONS}.items())}


@cache
def resolve(place: Place) -> Any:
    """Only ever given a place from the tables, so a model's modules are imported when it needs them."""
    return reduce(getattr, place[1].split("."), import_module(place[0]))


def word_for(maker: Any) -> Word | None:
    """The name and newest version of a class or a function, if it has one."""
    place = getattr(maker, "__module__", "builtins"), getattr(maker, "__qualname__", "")
    return _WORDS[place] if place in _WORDS and resolve(place) is maker else None
