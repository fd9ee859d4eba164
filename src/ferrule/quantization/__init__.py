"""Quantising a model: from an ONNX file with float32 weights to one with 8 or 4 bits."""

from typing import TYPE_CHECKING

from ferrule.imports import lazy_names

if TYPE_CHECKING:
    from ferrule.quantization.calibration import Range, calibrate
    from ferrule.quantization.conversion import convert
    from ferrule.quantization.driver import quantize
    from ferrule.quantization.model import Model
    from ferrule.quantization.preparation import prepare
    from ferrule.quantization.report import Report
    from ferrule.quantization.settings import Settings
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            **dict.fromkeys(["Range", "calibrate"], "calibration"),
            "convert": "conversion",
            "quantize": "driver",
            "Model": "model",
            "prepare": "preparation",
            "Report": "report",
            "Settings": "settings",
        },
    )

__all__ = ["Model", "Range", "Report", "Settings", "calibrate", "convert", "prepare", "quantize"]
