"""Export a policy to ONNX."""
