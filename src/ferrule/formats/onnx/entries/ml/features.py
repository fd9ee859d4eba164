"""The ops of ai.onnx.ml that prepare features and present results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from ferrule.errors import RunError, ShapeError
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, DType, OpaqueType, Output, TensorType
from ferrule.ir.sizes import fresh_symbol, product
from ferrule.ir.types import FLOAT32, INT64, STRING, is_float
from ferrule.ops.checks import require, require_broadcasts_to
from ferrule.ops.elementwise import absolute, at_least_float32, cast, equal, greater, is_nan, sqrt, where
from ferrule.ops.host_ops import on_host
from ferrule.ops.indexing import take
from ferrule.ops.movement import concat, pad, reshape, unsqueeze
from ferrule.ops.reduction import reduce_max, reduce_sum
from ferrule.ops.sources import constant, iota

ml_op = partial(onnx_op, domain="ai.onnx.ml")


def as_rows(x: Output) -> Output:
    """[samples, features]. A vector is one sample."""
    require(x.rank > 0, "it needs a vector of features or a batch of them, not a scalar")
    return unsqueeze(x, 0) if x.rank == 1 else reshape(x, [x.shape[0], product(x.shape[1:])])


def one_list(**lists: Any) -> Array:
    """The one attribute of these that is given, in the element type that its name says."""
    given = [(name, values) for name, values in lists.items() if values is not None and len(values)]
    require(len(given) == 1, f"it needs exactly one of {', '.join(lists)}")
    name, values = given[0]
    dtype = STRING if "string" in name else INT64 if "int" in name else FLOAT32
    return values.ravel() if isinstance(values, np.ndarray) else np.array(values, dtype)


def _per_feature(values: Any, x: Output) -> Output:
    vector = constant(values, x.dtype)
    require_broadcasts_to(vector.shape, x.shape[-1:] or (1,))
    return vector if x.rank else reshape(vector, [])


@ml_op("Scaler")
def scaler(x: Output, *, offset: tuple[float, ...] = (0.0,), scale: tuple[float, ...] = (1.0,)) -> Output:
    x = at_least_float32(x)
    return cast((x - _per_feature(offset, x)) * _per_feature(scale, x), FLOAT32)


@ml_op("Binarizer")
def binarizer(x: Output, *, threshold: float = 0.0) -> Output:
    return cast(greater(at_least_float32(x), threshold), x.dtype)


@ml_op("Imputer")
def imputer(
    x: Output,
    *,
    imputed_value_floats: tuple[float, ...] = (),
    imputed_value_int64s: tuple[int, ...] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Output:
    values = one_list(imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s)
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    return where(is_nan(x) if math.isnan(replaced) else equal(x, replaced), _per_feature(values, x), x)


@ml_op("Normalizer")
def normalizer(x: Output, *, norm: str = "MAX") -> Output:
    require(norm in ("MAX", "L1", "L2"), f"{norm!r} is not MAX, L1 or L2")
    x = at_least_float32(x)
    if norm == "MAX":
        divisor = reduce_max(x, -1, keep=True)
    else:
        divisor = reduce_sum(absolute(x), -1, keep=True) if norm == "L1" else sqrt(reduce_sum(x * x, -1, keep=True))
    return cast(where(equal(divisor, 0), x, x / divisor), FLOAT32)


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Output, indices: Output) -> Output:
    return take(unsqueeze(x, 0) if x.rank == 1 else x, reshape(indices, [product(indices.shape)]), -1)


@ml_op("FeatureVectorizer")
def feature_vectorizer(*inputs: Output, inputdimensions: tuple[int, ...]) -> Output:
    require(len(inputs) == len(inputdimensions), f"it has {len(inputs)} inputs but {len(inputdimensions)} sizes")
    rows = [cast(as_rows(x), FLOAT32) for x in inputs]
    return concat([pad(x, [0, 0], [0, size - x.shape[1]]) for x, size in zip(rows, inputdimensions, strict=True)], 1)


def _key(value: Any) -> Any:
    return value if value == value else None  # So that NaN finds NaN.


def _looked_up(x: Array, *, table: Mapping[Any, Any], default: Any, dtype: DType) -> Array:
    keys = x.ravel().tolist()
    found = list(map(table.get, map(_key, keys) if is_float(x.dtype) else keys, repeat(default)))
    if default is None and None in found:
        raise RunError(f"none of its categories is {keys[found.index(None)]!r}")
    return np.fromiter(found, dtype, len(found)).reshape(x.shape)


def _look_up(label: str, x: Output, keys: Array, values: Array, default: Any) -> Output:
    require(keys.size == values.size, f"it has {keys.size} keys but {values.size} values")
    require((x.dtype == STRING) == (keys.dtype == STRING), f"its keys are {keys.dtype.name}, but its input is {x.type}")
    table = dict(zip(map(_key, keys.tolist()), values.tolist(), strict=True))
    type = TensorType(values.dtype, x.shape)
    return on_host(label, _looked_up, [x], type, table=table, default=default, dtype=values.dtype)[0]


@ml_op("OneHotEncoder")
def one_hot_encoder(
    x: Output, *, cats_int64s: tuple[int, ...] = (), cats_strings: tuple[str, ...] = (), zeros: int = 1
) -> Output:
    keys = one_list(cats_int64s=cats_int64s, cats_strings=cats_strings)
    x = x if x.dtype == STRING else cast(x, INT64)
    places = _look_up("OneHotEncoder", x, keys, np.arange(keys.size, dtype=INT64), -1 if zeros else None)
    return cast(equal(unsqueeze(places, -1), iota(keys.size)), FLOAT32)


@ml_op("CategoryMapper")
def category_mapper(
    x: Output,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Output:
    numbers, strings = np.array(cats_int64s, INT64), np.array(cats_strings, STRING)
    if x.dtype == STRING:
        return _look_up("CategoryMapper", x, strings, numbers, default_int64)
    return _look_up("CategoryMapper", x, numbers, strings, default_string)


@ml_op("LabelEncoder")
def label_encoder_by_position(
    x: Output, *, classes_strings: tuple[str, ...] = (), default_int64: int = -1, default_string: str = "_Unused"
) -> Output:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@ml_op("LabelEncoder", since=2)
def label_encoder(
    x: Output,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: tuple[float, ...] = (),
    keys_int64s: tuple[int, ...] = (),
    keys_strings: tuple[str, ...] = (),
    keys_tensor: Array | None = None,
    values_floats: tuple[float, ...] = (),
    values_int64s: tuple[int, ...] = (),
    values_strings: tuple[str, ...] = (),
    values_tensor: Array | None = None,
) -> Output:
    keys = one_list(floats=keys_floats, int64s=keys_int64s, strings=keys_strings, tensor=keys_tensor)
    values = one_list(floats=values_floats, int64s=values_int64s, strings=values_strings, tensor=values_tensor)
    default = default_string if values.dtype == STRING else default_float if is_float(values.dtype) else default_int64
    return _look_up("LabelEncoder", x, keys, values, default if default_tensor is None else default_tensor.item())


def _zipped(scores: Array, *, labels: list[Any]) -> list[dict[Any, float]]:
    if scores.shape[1] != len(labels):
        raise ShapeError(f"it has {len(labels)} labels for {scores.shape[1]} scores")
    if len(scores) <= len(labels):
        return [dict(zip(labels, row)) for row in scores.tolist()]  # noqa: B905
    maps: list[dict[Any, float]] = [{} for _ in range(len(scores))]
    for label, column in zip(labels, scores.T.tolist(), strict=True):  # Twice as quick as a row at a time.
        for mapping, score in zip(maps, column, strict=True):
            mapping[label] = score
    return maps


@ml_op("ZipMap")
def zip_map(
    x: Output, *, classlabels_int64s: tuple[int, ...] = (), classlabels_strings: tuple[str, ...] = ()
) -> Output:
    labels = one_list(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    return on_host("ZipMap", _zipped, [as_rows(x)], OpaqueType("sequence"), labels=labels.tolist())[0]


_known_places: dict[int, tuple[Sequence[Any], dict[Any, int]]] = {}


def _places(keys: Sequence[Any]) -> dict[Any, int]:
    """The place of each key. The last few answers are kept, by the identity of the list, which they keep alive."""
    if (known := _known_places.get(id(keys))) is None:
        if len(_known_places) >= 16:
            _known_places.clear()
        known = _known_places[id(keys)] = keys, {key: place for place, key in enumerate(keys)}
    return known[1]


def _values_of(mapping: Any, *, keys: Sequence[Any] | None, dtype: DType) -> Array:
    if not isinstance(mapping, dict):
        raise ShapeError("its input must be a map")
    absent = "" if dtype == STRING else 0
    if keys is None or len(keys) < 2 * len(mapping) or len(places := _places(keys)) < len(keys):
        return np.array([[mapping.get(key, absent) for key in (sorted(mapping) if keys is None else keys)]], dtype)
    # A sparse map is quicker walked than the keys.
    row = np.full((1, len(keys)), absent, dtype) if dtype == STRING else np.zeros((1, len(keys)), dtype)
    cells: Any = row[0].data if dtype == FLOAT32 else row[0]  # A memoryview is set three times as quickly.
    for key, value in mapping.items():
        if key in places:
            cells[places[key]] = value
    return row


@ml_op("DictVectorizer")
def dict_vectorizer(
    mapping: Output, *, int64_vocabulary: tuple[int, ...] = (), string_vocabulary: tuple[str, ...] = ()
) -> Output:
    keys = one_list(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary).tolist()
    type = TensorType(mapping.dtype, (1, len(keys)))
    return on_host("DictVectorizer", _values_of, [mapping], type, keys=keys, dtype=mapping.dtype)[0]


def _cast_values(mapping: Any, *, keys: Sequence[int] | None, dtype: DType) -> Array:
    if dtype == STRING:
        text = {key: value if isinstance(value, str) else f"{np.float32(value):f}" for key, value in mapping.items()}
        values = _values_of(text, keys=keys, dtype=dtype)
        return values if keys is None else np.where([key in mapping for key in keys], values, "0.f")
    if isinstance(next(iter(mapping.values()), None), str):
        mapping = {key: float(value) for key, value in mapping.items()}
    return _values_of(mapping, keys=keys, dtype=dtype)


@ml_op("CastMap")
def cast_map(mapping: Output, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Output:
    dtypes = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}
    require(cast_to in dtypes and map_form in ("DENSE", "SPARSE"), f"it cannot cast {map_form} maps {cast_to}")
    keys = None if map_form == "DENSE" else range(max_map)
    type = TensorType(dtypes[cast_to], (1, fresh_symbol() if keys is None else len(keys)))
    return on_host("CastMap", _cast_values, [mapping], type, keys=keys, dtype=type.dtype)[0]
