"""What a plug-in needs of mixr to define ops and to rewrite graphs. See docs/extending.md."""

from mixr.dialects.migraphx import Shaped
from mixr.dialects.plugin_ops import ElementwisePluginOp, OnnxOperator, PluginOp
from mixr.dialects.tracing import TracedTensor, replace_op

__all__ = [
    "ElementwisePluginOp",
    "OnnxOperator",
    "PluginOp",
    "Shaped",
    "TracedTensor",
    "replace_op",
]
