"""The base classes of a plug-in's ops.

Such an op is lowered by decomposing it into built-in ops. So it fuses as they do, runs on every
target, and leaves nothing of the plug-in in a saved program. The reference keeps the op whole and
uses its own meaning, which is how a wrong decomposition shows.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region
from xdsl.traits import OpTrait

from mixr import plugins
from mixr.algebra.sizes import NeedsStatic
from mixr.dialects.interfaces import Decomposable, Decomposition
from mixr.dialects.migraphx import Shaped, TensorOp
from mixr.dialects.migraphx.base import (
    broadcast_shapes,
    pair_broadcast_lengths,
    require,
    require_same_dtype,
)
from mixr.dialects.migraphx.values import Array
from mixr.dialects.syntax import location_of
from mixr.dialects.tracing import Trace, TracedTensor
from mixr.support.errors import Error
from mixr.support.lazy_numpy import np


class PluginOp(TensorOp, Decomposable):
    """An op with a shape rule in `infer`, a meaning in `evaluate` and a lowering in `decompose`."""

    def infer(self) -> Shaped:
        raise Error(f"{self.name} has no shape rule: give its class a method infer")

    def evaluate(self, *operands: Any, **_: Any) -> Array:
        raise Error("its class has no method evaluate, so there is no meaning to check it against")

    def decompose(self, *operands: Any, **_: Any) -> TracedTensor:
        raise Error("its class has no method decompose, so it has no lowering")

    def verify_(self) -> None:
        require(self.operands, "needs an operand")
        is_shaped = all(isinstance(type, Shaped) for type in self.operand_types)
        require(is_shaped, "needs operands of !migraphx.shaped types")
        require(isinstance(self.infer(), Shaped), "has a method infer that returns no Shaped")
        super().verify_()

    def evaluate_checked(self, operands: Sequence[Array]) -> Array:
        """Call `evaluate` on arrays that it cannot change, and check what it returns."""
        with self._report_errors("evaluated"):
            result = np.asarray(self.evaluate(*(np.broadcast_to(x, x.shape) for x in operands)))
            if result.dtype.kind not in "biuf":
                raise Error(f"evaluate must return an array of numbers, not of {result.dtype}")
            if result.shape != self.type.shape:
                shapes = f"{list(result.shape)}, but the op's result is {self.type.brief}"
                raise Error(f"evaluate gives the shape {shapes}")
        return result

    def build_decomposition(self) -> Decomposition:
        block, trace = Block(arg_types=self.operand_types), Trace()
        with self._report_errors("decomposed"):
            result = trace.run(self.decompose, block.args, self.type)
        block.add_ops([*trace.ops, ReturnOp(result)])
        function = FuncOp("decomposition", (block.arg_types, [self.type]), Region(block))
        return Decomposition(function, trace.constant_errors)

    @contextmanager
    def _report_errors(self, participle: str) -> Iterator[None]:
        """Report an exception at the op, with the line of the plug-in that it came through."""
        try:
            yield
        except (MemoryError, RecursionError):
            raise
        except NeedsStatic as error:
            raise error.at(location_of(self)) from None
        except Exception as error:
            cause = plugins.explain_error(error)
            if cause is None:
                cause = (
                    error if isinstance(error, Error) else Error(plugins.describe_exception(error))
                )
            line = f" ({cause.location})" if cause.location else ""
            message = f"{self.name} cannot be {participle}: {cause.message}{line}"
            raise Error(message, location_of(self)) from error


class ElementwisePluginOp(PluginOp):
    """An op whose operands have one element type, and broadcast to the result's shape."""

    def infer(self) -> Shaped:
        require_same_dtype(*self.inputs)
        return Shaped.of(broadcast_shapes(self.inputs), self.inputs[0].dtype)

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        return pair_broadcast_lengths(self.inputs)


@dataclass(frozen=True)
class OnnxOperator(OpTrait):
    """A plug-in op with this trait is what the ONNX importer makes of a custom operator."""

    domain: str
    op_type: str


def find_onnx_op(domain: str, op_type: str) -> type[PluginOp] | None:
    """Find the op for an ONNX operator, in the loaded files and then in installed packages."""
    for list_plugins in plugins.loaded_files, plugins.installed_packages:
        dialects = (get() for plugin in list_plugins() for get in plugin.dialects.values())
        for op in (op for dialect in dialects for op in dialect.operations):
            if issubclass(op, PluginOp) and op.has_trait(OnnxOperator(domain, op_type)):
                return op
    return None
