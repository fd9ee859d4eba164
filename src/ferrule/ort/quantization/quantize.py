"""From a file to a quantised file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.errors import FeedError
from ferrule.ort.quantization.calibrate import CalibrationDataReader, CalibrationMethod, create_calibrator
from ferrule.ort.quantization.onnx_quantizer import ONNXQuantizer
from ferrule.ort.quantization.quant_utils import QuantFormat, QuantizationMode, QuantType


def quantize_dynamic(
    model_input: Any,
    model_output: str | os.PathLike[str],
    op_types_to_quantize: Sequence[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    weight_type: QuantType = QuantType.QInt8,
    nodes_to_quantize: Sequence[str] | None = None,
    nodes_to_exclude: Sequence[str] | None = None,
    use_external_data_format: bool = False,
    extra_options: Mapping[str, Any] | None = None,
) -> None:
    """8-bit weights, and activations whose scales each run finds."""
    form = (QuantizationMode.IntegerOps, False, weight_type, QuantType.QUInt8, None)
    chosen = (nodes_to_quantize, nodes_to_exclude, op_types_to_quantize)
    quantizer = ONNXQuantizer(model_input, per_channel, reduce_range, *form, *chosen, extra_options)
    quantizer.apply()
    quantizer.model.save_model_to_file(model_output, use_external_data_format)


def quantize_static(
    model_input: Any,
    model_output: str | os.PathLike[str],
    calibration_data_reader: CalibrationDataReader | None = None,
    quant_format: QuantFormat = QuantFormat.QDQ,
    op_types_to_quantize: Sequence[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    activation_type: QuantType = QuantType.QInt8,
    weight_type: QuantType = QuantType.QInt8,
    nodes_to_quantize: Sequence[str] | None = None,
    nodes_to_exclude: Sequence[str] | None = None,
    use_external_data_format: bool = False,
    calibrate_method: CalibrationMethod = CalibrationMethod.MinMax,
    calibration_providers: Sequence[Any] | None = None,
    extra_options: Mapping[str, Any] | None = None,
) -> None:
    """8-bit weights, and activations whose scales come from the reader's samples."""
    if calibration_data_reader is None:
        raise FeedError("quantize_static has no samples; pass calibration_data_reader, or call quantize_dynamic")
    extra = extra_options or {}
    options = {"percentile": extra.get("CalibPercentile"), "moving_average": extra.get("CalibMovingAverage")}
    options["per_channel"] = per_channel
    calibrator = create_calibrator(model_input, calibrate_method=calibrate_method, extra_options=options)
    calibrator.collect_data(calibration_data_reader)
    mode = QuantizationMode.QLinearOps if str(quant_format) == "QOperator" else None
    form = (mode, True, weight_type, activation_type, calibrator.compute_data())
    chosen = (nodes_to_quantize, nodes_to_exclude, op_types_to_quantize)
    quantizer = ONNXQuantizer(model_input, per_channel, reduce_range, *form, *chosen, extra)
    quantizer.apply()
    quantizer.model.save_model_to_file(model_output, use_external_data_format)
