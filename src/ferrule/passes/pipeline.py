"""The order in which the rules run."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from ferrule.ir import Graph, Node, Output
from ferrule.ir.sizes import known_facts
from ferrule.ops.composite import Composite
from ferrule.passes import algebra, attention, linear, movement, norms, weights
from ferrule.passes.folding import (
    eliminate_common_subexpressions,
    feeds_integer_product,
    fold_shape,
    fold_sizes,
    folding,
    is_dequantized,
)
from ferrule.passes.gelu import recognize_gelu
from ferrule.passes.reorg import fold_reorg_into_conv
from ferrule.passes.rolls import roll_in_place
from ferrule.passes.slicing import narrow_before_gathering, slice_before_computing
from ferrule.passes.widening import rounds_between_ops, widen_short_floats
from ferrule.passes.windows import trim_window
from ferrule.rewrite import Rule, of, rewrite, rule


def _basic_rules(held: Callable[[Output], bool]) -> list[Rule]:
    return [
        fold_shape,
        fold_sizes,
        eliminate_common_subexpressions(),
        trim_window,
        folding(held),
        *movement.RULES,
        *algebra.EARLY_RULES,
    ]


def recognize(graph: Graph, widen: bool = True) -> None:
    """Simplify `graph` in place, and make norms, GELU and attention whole where they are spelt out."""
    basic = _basic_rules(lambda value: feeds_integer_product(value) or (widen and rounds_between_ops(value)))
    rewrite(graph, [*basic, *norms.RULES, recognize_gelu, *attention.RULES, fold_reorg_into_conv])


def optimize(graph: Graph, widen: bool = True) -> None:
    """Simplify `graph` in place, in ways that suit every device. Without `widen`, each op rounds to its own type."""
    recognize(graph, widen)
    if widen:
        widen_short_floats(graph)
    late = [slice_before_computing, narrow_before_gathering, roll_in_place]
    rewrite(graph, [*_basic_rules(feeds_integer_product), *weights.RULES, *algebra.LATE_RULES, *late])
    if rewrite(graph, linear.RULES):  # Last, since scales must be in the weights by then.
        rewrite(graph, _basic_rules(feeds_integer_product))


def decompose(graph: Graph, keep: Callable[[Node], bool]) -> None:
    """Replace each composite that `keep` rejects by simpler ops, in place, and fold the constants that result.

    `keep` is asked once about each composite: about those already in the graph, before anything changes.
    """
    is_kept = cache(keep)
    if all([is_kept(node) for node in graph.nodes() if isinstance(node.op, Composite)]):  # noqa: C419
        return

    @rule(of(Composite))
    def expand_composite(root: Output) -> Output:
        assert isinstance(root.op, Composite)
        if is_kept(root.node):
            return root
        with known_facts().recording(str(root.node)):  # Its parts may ask more of the sizes than it did.
            return root.op.decompose(*root.node.sources)

    rewrite(graph, [expand_composite, *_basic_rules(is_dequantized)])
