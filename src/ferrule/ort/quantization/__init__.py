"""`onnxruntime.quantization` over ferrule's quantiser. The modules have the names that libraries import."""

from ferrule.ort.quantization.calibrate import (
    CalibraterBase,
    CalibrationDataReader,
    CalibrationMethod,
    create_calibrator,
)
from ferrule.ort.quantization.qdq_quantizer import QDQQuantizer
from ferrule.ort.quantization.quant_utils import QuantFormat, QuantizationMode, QuantType
from ferrule.ort.quantization.quantize import quantize_dynamic, quantize_static
from ferrule.ort.quantization.shape_inference import quant_pre_process

__all__ = [
    "CalibraterBase",
    "CalibrationDataReader",
    "CalibrationMethod",
    "QDQQuantizer",
    "QuantFormat",
    "QuantType",
    "QuantizationMode",
    "create_calibrator",
    "quant_pre_process",
    "quantize_dynamic",
    "quantize_static",
]
