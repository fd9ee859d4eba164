"""Entries for ops outside the standard: ONNX Runtime's com.microsoft domain, and GGUF's packed weights."""
