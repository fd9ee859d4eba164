"""GEMM: the blocked driver, the micro-kernel, its element types, and AMX."""
