"""Entries for ONNX Runtime's com.microsoft domain, and GGUF's packed weights."""
