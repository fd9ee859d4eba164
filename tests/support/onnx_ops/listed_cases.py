"""ONNX's node tests whose expected values are not the only right ones, each with the reason."""

import numpy as np

# These expect the draws of one particular generator. The ops are tested by their distribution elsewhere.
RANDOM = [
    *(f"test_bernoulli{variant}{form}" for variant in ("", "_double", "_seed") for form in ("", "_expanded")),
    *(f"test_training_dropout{variant}" for variant in ("", "_default", "_mask", "_default_mask")),
]
# The expected values count cells that only ceil_mode adds. PyTorch and ONNX Runtime do not.
CONTRADICTED = ["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
# These expect particular rounding errors, so each is held instead to the absolute error that its arithmetic allows.
ROUNDING = {
    # Where the exact result is 0, the expected one holds the noise of a float32 FFT. ONNX Runtime fails these too.
    "test_dft_inverse": 1e-6,
    "test_dft_inverse_opset19": 1e-6,
    # A chain of float16 ops, each rounded, ends two units in the last place from the expected values.
    "test_attention_4d_causal_fp16_expanded": 2**-10,
    # The expected values need log1p, but the expanded graph takes the log of a sum that rounds to 1.
    # ONNX's own evaluator fails these too.
    **{
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}": np.finfo(dtype).eps
        for dtype in ("float16", "float32", "float64")
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    },
}
LISTED = {*RANDOM, *CONTRADICTED, *ROUNDING}
