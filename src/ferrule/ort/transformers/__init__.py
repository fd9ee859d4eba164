"""What libraries import from `onnxruntime.transformers`."""
