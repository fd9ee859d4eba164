"""The static quantiser as an object."""

from __future__ import annotations

from typing import Any

from ferrule.ort.quantization.onnx_quantizer import ONNXQuantizer


class QDQQuantizer(ONNXQuantizer):
    """Takes the arguments of `ONNXQuantizer`, less `mode` and `static`."""

    def __init__(self, model: Any, per_channel: bool, reduce_range: bool, *others: Any, **named: Any) -> None:
        super().__init__(model, per_channel, reduce_range, None, True, *others, **named)
