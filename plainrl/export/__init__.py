"""Export a policy to ONNX."""

from plainrl.export.export import Args, export, main

__all__ = ["Args", "export", "main"]
