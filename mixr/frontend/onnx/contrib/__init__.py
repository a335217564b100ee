"""These importers handle `com.microsoft`: what onnxruntime's optimizers and quantizers write."""

from mixr.frontend.onnx.contrib import (  # noqa: F401 - importing them registers their operators.
    attention,
    experts,
    fused,
    quantized,
)
