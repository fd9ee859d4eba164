"""The quantiser as an object, which is how Optimum drives it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ferrule import quantization
from ferrule.errors import UnsupportedError
from ferrule.ort.quantization.quant_utils import QuantizationMode, QuantType

if TYPE_CHECKING:
    from onnx import ModelProto

# Options that would change the numbers. The rest only say how ONNX Runtime should arrange its own work.
_REFUSED = ("TensorQuantOverrides", "UseQDQContribOps")


class ONNXModel:
    """What a quantiser's `model` is."""

    def __init__(self, content: quantization.Model) -> None:
        self.content = content

    @property
    def model(self) -> ModelProto:
        return self.content.to_proto()

    def save_model_to_file(self, output_path: str | os.PathLike[str], use_external_data_format: bool = False) -> None:
        self.content.save(output_path, use_external_data_format)


class ONNXQuantizer:
    def __init__(
        self,
        model: Any,
        per_channel: bool,
        reduce_range: bool,
        mode: QuantizationMode | None,
        static: bool,
        weight_qType: QuantType,
        activation_qType: QuantType,
        tensors_range: Mapping[str, Any] | None,
        nodes_to_quantize: Sequence[str] | None,
        nodes_to_exclude: Sequence[str] | None,
        op_types_to_quantize: Sequence[str] | None,
        extra_options: Mapping[str, Any] | None = None,
    ) -> None:
        extra = extra_options or {}
        if refused := [name for name in _REFUSED if extra.get(name)]:
            raise UnsupportedError(f"ferrule's quantiser has no option {refused[0]}; leave it out of extra_options")
        if static and mode is not None:
            warnings.warn("ferrule writes static models in the QDQ format, and not as QOperator", stacklevel=2)
        self._settings = quantization.Settings(
            "static" if static else "dynamic",
            per_channel=bool(per_channel),
            reduce_range=bool(reduce_range),
            weight_type=_byte_type(weight_qType),
            activation_type=_byte_type(activation_qType),
            symmetric=bool(extra.get("ActivationSymmetric")),
            include=frozenset(nodes_to_quantize or ()),
            exclude=frozenset(nodes_to_exclude or ()),
            op_types=frozenset(op_types_to_quantize or ()),
        )
        self._ranges = {
            name: found
            if isinstance(found, quantization.Range)
            else quantization.Range(float(found[0]), float(found[1]))
            for name, found in (tensors_range or {}).items()
        }
        self._original = quantization.prepare(model)
        self.model = ONNXModel(self._original)

    def quantize_model(self) -> ModelProto:
        self.apply()
        return self.model.model

    def apply(self) -> None:
        """`quantize_model` without the copy of the weights that its result needs."""
        converted, layers = quantization.convert(self._original, self._settings, self._ranges)
        if not layers:
            warnings.warn("no layer was quantised: none that was chosen has float32 weights and gains", stacklevel=3)
        self.model = ONNXModel(converted)


def _byte_type(type: QuantType) -> str:
    if (name := getattr(type, "name", type)) not in ("QInt8", "QUInt8"):
        raise UnsupportedError(
            f"ferrule does not quantise to {name}; use QuantType.QInt8 or QUInt8, "
            'or ferrule.quantize(..., mode="weights", bits=4) for 4-bit weights'
        )
    return "int8" if name == "QInt8" else "uint8"
