"""Let Dynamo trace recurrent modules, but only while it traces for mixr.

Dynamo refuses `nn.LSTM`, `nn.GRU` and `nn.RNN` unless a global flag is set, which would change what
other back ends get. With that flag it unrolls them, which fixes their length, and before 2.13 gives
an LSTM's last states a wrong shape. So under mixr they become one operator with a shape rule of its own.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import ConstantVariable, ListVariable, TupleVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.utils._pytree import tree_leaves, tree_map_only

from mixr.frontend.torch.recurrences import RECUR

KINDS = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "rnn_tanh",
    torch.rnn_relu: "rnn_relu",
}
OBSTACLES = (
    "mixr compiles no recurrent layer with gradients, dropout, autocast or a packed sequence."
)
WRAPPERS = "_torchdynamo_orig_backend", "compiler_fn"
"""Dynamo's wrappers of a back end hold it in these attributes."""


@cache
def trace_recurrences_for(backend: Callable[..., Any]) -> None:
    """Hook into Dynamo. Each hook does nothing while it traces for another back end."""
    wrap_module = VariableBuilder.wrap_module
    call_function = TorchInGraphFunctionVariable.call_function

    def is_ours(tracer: Any) -> bool:
        compiler = tracer.output.compiler_fn
        while compiler is not None and compiler is not backend:
            compiler = next((getattr(compiler, x) for x in WRAPPERS if hasattr(compiler, x)), None)
        return compiler is backend

    @wraps(wrap_module)
    def wrap_any_module(self: Any, value: Any) -> Any:
        if not isinstance(value, torch.nn.RNNBase) or not is_ours(self.tx):
            return wrap_module(self, value)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap_module(self, value)

    @wraps(call_function)
    def call_any_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        kind = next((kind for function, kind in KINDS.items() if function is self.value), None)
        if kind is None or kwargs or not is_ours(tx):
            return call_function(self, tx, args, kwargs)
        if not _can_compile(args):
            unimplemented(gb_type="mixr", context=kind, explanation=OBSTACLES, hints=[])
        x, states, weights, has_biases, layers, _, _, *layout = args
        states = ListVariable(states.unpack_var_sequence(tx) if kind == "lstm" else [states])
        given = [ConstantVariable.create(kind), x, states, weights, has_biases, layers, *layout]
        results = call_function(TorchInGraphFunctionVariable(RECUR), tx, given, {})
        return TupleVariable(results.unpack_var_sequence(tx))

    VariableBuilder.wrap_module = wrap_any_module
    TorchInGraphFunctionVariable.call_function = call_any_function


def _can_compile(args: Sequence[Any]) -> bool:
    """Tell whether a call is plain inference on a tensor, and not on a packed sequence."""
    traced = [x.as_proxy() for x in args]
    given = tree_map_only(fx.Proxy, lambda x: x.node.meta["example_value"], traced)
    x, (dropout, train) = given[0], given[5:7]
    tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
    return (
        x.dim() == 3
        and not (train and dropout)
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        and not torch.is_autocast_enabled(x.device.type)
        and {(each.dtype, each.device) for each in tensors} == {(x.dtype, x.device)}
        and all(n > 0 for n in x.shape)
    )
