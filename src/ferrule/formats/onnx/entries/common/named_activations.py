"""Activations that an attribute names, as the recurrent layers and ONNX Runtime's fused ops have them."""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.registry import versions_of
from ferrule.ir import Output
from ferrule.ops.checks import require

# The parameters that each takes, in order.
PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], ("alpha",)),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def standard_op(name: str, *inputs: Output | None, **attributes: Any) -> Output:
    """The first result of the newest version of an op of the default domain."""
    results = versions_of("", name)[0].build(*inputs, **attributes)
    return results if isinstance(results, Output) else results[0]


def activation_name(name: str) -> str:
    """Exporters differ in their use of capitals."""
    for known in PARAMETERS:
        if known.lower() == name.lower():
            return known
    raise UnsupportedError(f"the activation {name!r} is unknown; use one of {', '.join(PARAMETERS)}")


def activate(x: Output, name: str, *in_order: float, **given: float) -> Output:
    """Apply an activation, or none if the name is empty. Parameters that are left out take their defaults."""
    if not name:
        return x
    name = activation_name(name)
    given |= dict(zip(PARAMETERS[name], in_order, strict=False))
    require(given.keys() <= set(PARAMETERS[name]), f"the activation {name} does not take {' and '.join(given)}")
    match name:
        case "Affine":
            return x * given.get("alpha", 1) + given.get("beta", 0)
        case "ScaledTanh":
            return ops.tanh(x * given.get("beta", 1)) * given.get("alpha", 1)
        case "ParametricSoftplus":
            return standard_op("Softplus", x * given.get("beta", 1)) * given.get("alpha", 1)
        case "Clip":
            return ops.clip(x, given.get("min", -math.inf), given.get("max", math.inf))
    return standard_op(name, x, **given)
