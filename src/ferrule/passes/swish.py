"""Recognising swish and its gated form. CPUs compute it in fewer steps, and training keeps only its inputs."""

from __future__ import annotations

from ferrule.ir import Output
from ferrule.ops.training import Swish
from ferrule.passes.queries import used_once
from ferrule.rewrite import Declined, anything, of, rule


@rule(anything("x") * of("sigmoid", anything("x")).where(used_once))
def recognize_swish(x: Output) -> Output:
    return Swish()(x)


@rule(of(Swish, anything("x")).where(used_once) * anything("factor"))
def recognize_gated_swish(x: Output, factor: Output) -> Output | Declined:
    return Swish()(x, factor) if factor.shape == x.shape else Declined("the factor is broadcast")


RULES = (recognize_swish, recognize_gated_swish)
