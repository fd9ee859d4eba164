"""The step that ONNX Runtime's guide puts before quantising."""

from __future__ import annotations

import os
from typing import Any

from ferrule import quantization


def quant_pre_process(
    input_model: Any,
    output_model_path: str | os.PathLike[str],
    *others: Any,
    save_as_external_data: bool = False,
    **options: Any,
) -> None:
    """Fold constants and batch norms. The quantiser does that anyway and needs no shapes, so the rest has no effect."""
    quantization.prepare(input_model).save(output_model_path, save_as_external_data)
