"""Let Dynamo trace recurrent modules, but only while it traces for mixr.

Dynamo refuses `nn.LSTM`, `nn.GRU` and `nn.RNN` unless a global flag is set, which would change what
other back ends get. With that flag it unrolls them, which fixes their length, and before 2.13 gives
an LSTM's last states a wrong shape. So under mixr they become one operator with a shape rule of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import BackendCompilerFailed, unimplemented
from torch._dynamo.variables import ConstantVariable, ListVariable, TupleVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.utils._pytree import tree_leaves, tree_map_only

from mixr.frontend.torch.recurrences import RECUR
from mixr.pytorch.options import Options
from mixr.support.errors import Error

KINDS = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "rnn_tanh",
    torch.rnn_relu: "rnn_relu",
}
WRAPPERS = "_torchdynamo_orig_backend", "compiler_fn"
"""Dynamo's wrappers of a back end hold it in these attributes."""


@cache
def trace_recurrences_for(backend: Callable[..., Any]) -> None:
    """Hook into Dynamo. Each hook does nothing while it traces for another back end."""
    wrap_module = VariableBuilder.wrap_module
    call_function = TorchInGraphFunctionVariable.call_function

    @contextmanager
    def blame_backend() -> Iterator[None]:
        """Dynamo would report any other exception from a hook as a bug of its own."""
        try:
            yield
        except Error as error:
            raise BackendCompilerFailed(backend, error, None) from None

    def find_options(tracer: Any) -> Options | None:
        """Return the options of this compile, or None if it is for another back end."""
        compiler, given = tracer.output.compiler_fn, None
        while compiler is not None and compiler is not backend:
            given = getattr(compiler, "kwargs", {}).get("options")
            compiler = next((getattr(compiler, x) for x in WRAPPERS if hasattr(compiler, x)), None)
        with blame_backend():
            return None if compiler is None else Options.read(given)

    @wraps(wrap_module)
    def wrap_any_module(self: Any, value: Any) -> Any:
        if not isinstance(value, torch.nn.RNNBase) or not find_options(self.tx):
            return wrap_module(self, value)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap_module(self, value)

    @wraps(call_function)
    def call_any_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        kind = next((kind for function, kind in KINDS.items() if function is self.value), None)
        if kind is None or kwargs or not (options := find_options(tx)):
            return call_function(self, tx, args, kwargs)
        if obstacle := _find_obstacle(args):
            reason = f"this recurrent layer {obstacle}"
            with blame_backend():
                options.report_fallback(reason)
            unimplemented(gb_type="mixr", context=kind, explanation=reason, hints=[])
        x, states, weights, has_biases, layers, _, _, *layout = args
        states = ListVariable(states.unpack_var_sequence(tx) if kind == "lstm" else [states])
        given = [ConstantVariable.create(kind), x, states, weights, has_biases, layers, *layout]
        results = call_function(TorchInGraphFunctionVariable(RECUR), tx, given, {})
        return TupleVariable(results.unpack_var_sequence(tx))

    VariableBuilder.wrap_module = wrap_any_module
    TorchInGraphFunctionVariable.call_function = call_any_function


def _find_obstacle(args: Sequence[Any]) -> str | None:
    """Return what keeps a call from being plain inference on a tensor."""
    traced = [x.as_proxy() for x in args]
    given = tree_map_only(fx.Proxy, lambda x: x.node.meta["example_value"], traced)
    x, tensors = given[0], [each for each in tree_leaves(given) if isinstance(each, Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return "needs gradients; call the model under torch.no_grad() or torch.inference_mode()"
    if x.dim() != 3:
        return "takes a packed sequence"
    layers, dropout, train = given[4:7]
    if train and dropout and layers > 1:  # Dropout comes only between layers.
        return "has dropout; call model.eval()"
    if torch.is_autocast_enabled(x.device.type):
        return "is under autocast"
    if {(each.dtype, each.device) for each in tensors} != {(x.dtype, x.device)}:
        return "takes tensors of several types or devices"
    return None if all(n > 0 for n in x.shape) else "takes an empty input"
