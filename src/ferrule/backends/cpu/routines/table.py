"""The host ops that the CPU compiles, by the stored name of the function that they hand their work to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ferrule.backends.cpu.routines import matrices, ngrams, selection, sorting, suppression, trees
from ferrule.formats.native.vocabulary import word_for
from ferrule.ir import Output, TensorType
from ferrule.ir.types import NATIVE_TYPES
from ferrule.ops.host_ops import as_partial
from ferrule.ops.opaque import Host

Expansion = Callable[..., Sequence[Output]]

# Each takes what the function itself takes, with graph values in place of arrays.
_EXPANSIONS: dict[str, Expansion] = {
    "couple_classes": matrices.expand_coupling,
    "determinant": matrices.expand_determinants,
    "distinct_rows": sorting.expand_distinct_rows,
    "forest.predict": trees.expand_forest,
    "look_up": selection.expand_look_up,
    "suppress_boxes": suppression.expand_suppress,
    "text.count_grams": ngrams.expand_counts,
}


def expansion(op: Host, inputs: Sequence[Output]) -> Expansion | None:
    types = [*op.types, *(value.type for value in inputs)]
    if not all(isinstance(type, TensorType) and type.dtype in NATIVE_TYPES for type in types):
        return None
    bound = as_partial(op.function)
    found = _EXPANSIONS.get((word_for(bound.func) or ("",))[0])
    return found and partial(found, *bound.args, **bound.keywords)
