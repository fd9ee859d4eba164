"""Strings and encoded images. All of these run on the host."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, Output, TensorType
from ferrule.ir.sizes import fresh_symbol
from ferrule.ir.types import BOOL, FLOAT32, INT64, STRING, open_type
from ferrule.ops.checks import broadcast_shapes, require
from ferrule.ops.elementwise import minimum
from ferrule.ops.host_ops import on_host

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _require_strings(*values: Output) -> None:
    for value in values:
        require(value.dtype == STRING, f"it needs strings, not {value.type}")


def _concatenated(a: Array, b: Array) -> Array:
    return np.asarray(a + b, STRING)


@onnx_op("StringConcat", since=20)
def string_concat(a: Output, b: Output) -> Output:
    _require_strings(a, b)
    return on_host("StringConcat", _concatenated, [a, b], TensorType(STRING, broadcast_shapes(a.shape, b.shape)))[0]


def _table(rows: Sequence[Sequence[str]], shape: tuple[int, ...], filler: str) -> Array:
    width = max(map(len, rows), default=0)
    padded = (row if len(row) == width else [*row, *[filler] * (width - len(row))] for row in rows)
    return np.fromiter(chain.from_iterable(padded), STRING, len(rows) * width).reshape(*shape, width)


def _split(x: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    rows = [text.split(delimiter, most) if delimiter else text.rstrip().split(None, most) for text in x.flat]
    rows = [[] if row == [""] else row for row in rows]
    return _table(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)


@onnx_op("StringSplit", since=20)
def string_split(x: Output, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Output]:
    _require_strings(x)
    types = TensorType(STRING, (*x.shape, fresh_symbol())), TensorType(INT64, x.shape)
    return on_host("StringSplit", _split, [x], *types, delimiter=delimiter, most=maxsplit)


def _recased(text: str, change: Callable[[str], str]) -> str:
    """Letter by letter, as C does it: "ß" does not become "SS"."""
    return change(text) if text.isascii() else "".join(c if len(change(c)) > 1 else change(c) for c in text)


def _normalized(x: Array, *, stopwords: frozenset[str], fold: Any, change: Any) -> Array:
    words = x.ravel().tolist()
    if not "".join(words).isascii():
        fold, change = partial(_recased, change=fold), partial(_recased, change=change)
    kept = list(map(change, [word for word in words if fold(word) not in stopwords] if stopwords else words))
    return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)


@onnx_op("StringNormalizer", since=10)
def string_normalizer(
    x: Output,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> Output:
    _require_strings(x)
    require(x.rank == 1 or (x.rank == 2 and not x.shape[0] - 1), f"it takes one row of strings, not {x.type}")
    changes = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    require(case_change_action in changes, f"{case_change_action!r} is not one of {', '.join(changes)}")
    if locale.lower().startswith(("tr", "az")):
        raise UnsupportedError(f"the locale {locale!r} changes case in a way of its own, which is not supported")
    fold: Any = str if is_case_sensitive else str.lower
    words = frozenset(_recased(word, fold) for word in stopwords)
    type = TensorType(STRING, (*x.shape[:-1], fresh_symbol()))
    settings = {"stopwords": words, "fold": fold, "change": changes[case_change_action]}
    return on_host("StringNormalizer", _normalized, [x], type, **settings)[0]


def _regex(pattern: str) -> re.Pattern[str]:
    """ONNX's patterns are RE2's. What Python would read differently is refused."""
    try:
        if re.search(r"\[:\^?[a-z]+:\]|\{,", pattern) or (re.search(r"\(\?[a-z]*i", pattern) and not pattern.isascii()):
            raise re.error("Python's syntax gives it another meaning")
        return re.compile(pattern, re.ASCII)
    except re.error as error:
        raise UnsupportedError(f"the pattern {pattern!r} is not supported: {error}; list the characters") from None


def _matches(x: Array, *, pattern: re.Pattern[str]) -> Array:
    return np.fromiter(map(bool, map(pattern.fullmatch, x.ravel().tolist())), BOOL, x.size).reshape(x.shape)


@onnx_op("RegexFullMatch", since=20)
def regex_full_match(x: Output, *, pattern: str = "") -> Output:
    _require_strings(x)
    return on_host("RegexFullMatch", _matches, [x], TensorType(BOOL, x.shape), pattern=_regex(pattern))[0]


def _between(text: str, separator: re.Pattern[str]) -> Iterable[str]:
    start = 0
    for match in separator.finditer(text):
        yield text[start : match.start()]
        start = match.end()
    yield text[start:]


def _tokens(x: Array, *, token: Any, separators: Sequence[Any], shortest: int, mark: bool, filler: str) -> Array:
    rows = []
    for text in x.flat:
        row = (
            [text] if not token else [m.group() for m in token.finditer(text)] if token.groups else token.findall(text)
        )
        for separator in separators:
            row = [piece for part in row for piece in _between(part, separator)]
        rows.append(row if shortest == 1 and all(row) else [piece for piece in row if len(piece) >= shortest])
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _table(rows, x.shape, filler)


@onnx_op("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Output, *, mark: int, mincharnum: int, pad_value: str, separators: tuple[str, ...] = (), tokenexp: str = ""
) -> Output:
    """scikit-learn's text vectorisers are exported with this."""
    _require_strings(x)
    require(bool(separators) != bool(tokenexp) and mincharnum > 0, "it needs one of separators and tokenexp")
    if separators == ("",):
        separators, tokenexp = (), "(?s)."
    for pattern in (tokenexp, *separators):
        if re.search(r"\||[*+?}]\?", re.sub(r"\\.|\[[^]]*\]", "x", pattern)):
            raise UnsupportedError(f"the pattern {pattern!r} has alternatives, of which the longest would have to win")
    patterns = {"token": tokenexp and _regex(tokenexp), "separators": list(map(_regex, separators))}
    type = TensorType(STRING, (*x.shape, fresh_symbol()))
    return on_host("Tokenizer", _tokens, [x], type, shortest=mincharnum, mark=mark, filler=pad_value, **patterns)[0]


def _counts(x: Array, *, columns: dict[tuple[Any, ...], int], width: int, lengths: Sequence[int], skips: int) -> Array:
    counts = np.zeros((*x.shape[:-1], width), np.float32)
    for row, items in zip(np.atleast_2d(counts), np.atleast_2d(x).tolist(), strict=True):
        found = [width]  # The column past the last is for unknown n-grams.
        for length in lengths:
            for step in range(1, min(skips + 1, len(items)) + 1 if length > 1 else 2):
                grams = zip(*(items[place * step :] for place in range(length)), strict=False)
                found += map(columns.get, grams, repeat(width))
        row[:] = np.bincount(found, minlength=width + 1)[:width]
    return counts


@onnx_op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Output,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> Output:
    require(x.rank in (1, 2), f"it takes a row or a batch of rows, not {x.type}")
    require(mode in ("TF", "IDF", "TFIDF"), f"{mode!r} is not TF, IDF or TFIDF")
    require((x.dtype == STRING) == bool(pool_strings), f"its pool is not of the same kind as {x.type}")
    pool: Sequence[Any] = pool_strings or pool_int64s
    ends = (*ngram_counts, len(pool))
    require(ends[0] >= 0 and list(ends) == sorted(ends), "ngram_counts must be ascending places in the pool")
    grams = [tuple(pool[at : at + n]) for n in range(1, len(ends)) for at in range(ends[n - 1], ends[n], n)]
    require(len(grams) == len(ngram_indexes) and min(ngram_indexes) >= 0, "ngram_indexes does not fit the pool")
    width = max(ngram_indexes) + 1
    settings = {
        "columns": dict(zip(grams, ngram_indexes, strict=True)),
        "lengths": sorted({len(gram) for gram in grams if min_gram_length <= len(gram) <= max_gram_length}),
        "skips": max_skip_count,
    }
    type = TensorType(FLOAT32, (*x.shape[:-1], width))
    counts = on_host("TfIdfVectorizer", _counts, [x], type, width=width, **settings)[0]
    counts = minimum(counts, 1) if mode == "IDF" else counts
    if not weights or mode == "TF":
        return counts
    require(len(weights) == len(grams), f"it has {len(weights)} weights for {len(grams)} n-grams")
    by_column = np.zeros(width, FLOAT32)
    by_column[list(ngram_indexes)] = weights
    return counts * by_column


def _decoded(data: Array, *, pixel_format: str) -> Array:
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("decoding images needs Pillow; install it with `pip install pillow`") from None
    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.zeros((0, 0, 1 if pixel_format == "Grayscale" else 3), np.uint8)  # As the op is defined.
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


@onnx_op("ImageDecoder", since=20)
def image_decoder(data: Output, *, pixel_format: str = "RGB") -> Output:
    require(pixel_format in ("RGB", "BGR", "Grayscale"), f"{pixel_format!r} is not RGB, BGR or Grayscale")
    return on_host("ImageDecoder", _decoded, [data], open_type(np.dtype(np.uint8), 3), pixel_format=pixel_format)[0]
