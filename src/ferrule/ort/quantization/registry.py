"""The op types that each form quantises. Libraries read the keys, as the default of `op_types_to_quantize`."""

IntegerOpsRegistry = dict.fromkeys(["Conv", "Gather", "Gemm", "MatMul"])
QLinearOpsRegistry = dict(IntegerOpsRegistry)
QDQRegistry = dict(IntegerOpsRegistry)
