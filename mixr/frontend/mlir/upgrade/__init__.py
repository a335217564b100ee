"""Rewrite the spellings of lowered IR that release e213fc6 printed into today's.

This is the only place that knows them. It runs after parsing and before verifying.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mixr.frontend.mlir.upgrade import kernel, simt

RELEASED_OPS: dict[str, type[Operation]] = {**simt.RELEASED_OPS}
"""The class that parses each op whose name no dialect has any longer."""


def upgrade(module: ModuleOp) -> None:
    kernel.upgrade(module)
    simt.upgrade(module)
