"""Computing once what would be computed on every run, or twice in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np

from ferrule.errors import FerruleError
from ferrule.ir import Node, Output
from ferrule.ir.types import FLOAT32, SHORT_FLOATS
from ferrule.ops.elementwise import Cast, Elementwise
from ferrule.ops.indexing import Gather
from ferrule.ops.known import SMALL
from ferrule.ops.movement import Broadcast, Concat, Reshape
from ferrule.ops.products import MatMul
from ferrule.ops.quantization import Dequantize
from ferrule.ops.sources import Constant, Iota, ShapeOf, Sizes, size_tensor
from ferrule.ops.windows import Conv
from ferrule.passes.queries import VIEWS, compact, source_of
from ferrule.rewrite import Declined, Rule, anything, of, rule

# A folded result may have this many elements, or this many times as many as its inputs, up to a limit.
_ALWAYS_FOLDED = 4096
_GROWTH, _GROWTH_BY_PADDING = 2, 16
_LARGEST_GROWN = 1 << 26
# Up to this size, a table such as attention's relative bias may grow as padding does.
_LARGEST_TABLE = 1 << 19
# A computed table of this size, such as a bank of mel filters, may grow by any factor.
_SMALL_TABLE = 1 << 15


def _may_be_constant(value: Output) -> bool:
    node = value.node
    for source in node.sources:
        if not isinstance(source.node.op, Constant | Iota | Broadcast | Reshape):
            return False
    return bool(node.sources) and node.op.pure and not node.op.opaque and len(node.tensors) == 1


def folding(held: Callable[[Output], bool]) -> Rule:
    """The rule that folds constants, except for those that `held` accepts."""

    @rule(anything().where(_may_be_constant))
    def fold_constants(root: Output) -> Output | Declined:
        op, sources = root.op, root.node.sources
        if isinstance(op, Broadcast) or (isinstance(op, Reshape) and isinstance(sources[0].op, Iota)):
            return Declined("it costs nothing as it is")
        arrays = [array for source in sources if (array := compact(source)) is not None]
        if len(arrays) < len(sources) or op.symbols:
            return Declined("it depends on a value or a size that only a run can tell")
        if held(root) or _widens_weights(root):
            return Declined("a later pass or a kernel needs it as it is")
        count, given = math.prod(root.static_shape), sum(array.size for array in arrays)
        is_small_table = isinstance(op, Gather | Elementwise) and count <= _LARGEST_TABLE
        growth = _GROWTH_BY_PADDING if isinstance(op, Concat) or is_small_table else _GROWTH
        whole = [s.static_shape for s in sources]
        largest = max(count, *map(math.prod, whole))
        always = _SMALL_TABLE if isinstance(op, Elementwise) else _ALWAYS_FOLDED
        if largest > max(always, given, min(given * growth, _LARGEST_GROWN)):
            return Declined("the result would be much larger than what is stored now")
        try:
            inputs = [
                a if a.shape == shape else np.broadcast_to(a, shape) for a, shape in zip(arrays, whole, strict=True)
            ]
            return Constant(np.asarray(op.evaluate(*inputs), root.dtype))()
        except (FerruleError, NotImplementedError) as error:
            return Declined(f"it is left to run time: {error}")

    return fold_constants


def _widens_weights(value: Output) -> bool:
    """Products read float16 and bfloat16 weights as they are, so a float32 copy would only take memory."""
    if not isinstance(value.op, Cast) or value.dtype != FLOAT32 or source_of(value).dtype not in SHORT_FLOATS:
        return False
    return all(isinstance(reader.node.op, MatMul | Conv) and reader.index == 1 for reader in value.consumers)


def is_dequantized(value: Output) -> bool:
    return isinstance(value.op, Dequantize)


def feeds_integer_product(weights: Output) -> bool:
    """Whether these are dequantised weights that are multiplied by another dequantised tensor."""
    stack = weights.consumers if is_dequantized(weights) else []
    while stack:
        reader = stack.pop()
        if isinstance(reader.node.op, VIEWS):
            stack += reader.node.output().consumers
        elif isinstance(reader.node.op, MatMul) or (isinstance(reader.node.op, Conv) and reader.index == 1):
            other = reader.node.sources[1 - reader.index]
            while isinstance(other.op, VIEWS):
                other = source_of(other)
            if isinstance(other.op, Dequantize):
                return True
    return False


@rule(of(ShapeOf, anything("x")))
def fold_shape(x: Output) -> Output:
    return size_tensor(list(x.shape))


@rule(of(Sizes).where(lambda sizes: not sizes.op.symbols))
def fold_sizes(root: Output) -> Output:
    return Constant(root.op.evaluate())()


def _identity(node: Node) -> Hashable:
    """Equal for nodes that give equal results."""
    op = node.op
    if isinstance(op, Constant) and op.value.size <= SMALL and op.value.dtype != object:
        return op.value.dtype, op.value.shape, op.value.tobytes()
    sources = [(source.node.serial, source.index) for source in node.sources]
    return op, *(sorted(sources) if op.commutative else sources)


def eliminate_common_subexpressions() -> Rule:
    """The rule that merges common subexpressions. It remembers the nodes that it has seen, so it serves one graph."""
    first: dict[Hashable, Node] = {}

    @rule(anything())
    def merge_duplicates(root: Output) -> Output:
        node = root.node
        if not node.op.pure or node.op.opaque:
            return root
        key = _identity(node)
        earlier = first.setdefault(key, node)
        if earlier is not node and not (any(o.consumers for o in earlier.outputs) and _identity(earlier) == key):
            earlier = first[key] = node  # The other has since been removed or rewired.
        return root if earlier is node else earlier.output(root.index)

    return merge_duplicates
