"""GEMM, convolution and attention on tensor cores."""
