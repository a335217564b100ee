"""This module states an attention's tuning key, and finds in a graph what sets one apart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Var
from mixr.algebra.kernel_spec import Attention
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DType
from mixr.tools.rocmlir.layouts import is_transposed, trace_offset
from mixr.tools.rocmlir.masks import find_mask, list_score_ops


def format_bool(value: bool) -> str:
    return str(value).lower()


@dataclass(frozen=True)
class AttentionOptions:
    """These are the fields that rocMLIR's newer keys add. The defaults are those of its older ones."""

    is_causal: bool = False
    returns_lse: bool = False
    split: int = 1
    window: int = 0
    band: int = 0
    heads: tuple[int, int] = (1, 1)
    """These count the heads of the queries, and then those of the keys and values."""
    has_scale: bool = False
    has_bias: bool = False
    transposes_bias: bool = False


@dataclass(frozen=True)
class AttentionKey:
    """A plain attention has the short key that every revision of rocMLIR reads."""

    dtype: DType
    transposes: Sequence[bool]
    batch: int
    seq_q: int
    seq_kv: int
    head_dim: int
    head_dim_v: int
    options: AttentionOptions

    def __str__(self) -> str:
        o, (heads, kv_heads) = self.options, self.options.heads
        is_plain = o == AttentionOptions(heads=(heads, heads))
        fields: dict[str, object] = {"t": self.dtype.stored}
        fields |= {f"trans{x}": format_bool(y) for x, y in zip("QKVO", self.transposes)}
        if not is_plain:
            fields |= {"causal": format_bool(o.is_causal), "return_lse": format_bool(o.returns_lse)}
            fields |= {"split_kv": o.split}
            fields |= {"sliding_window_size": o.window} if o.window else {}
            fields |= {"causal_look_back": o.band} if o.band else {}
            fields |= {"num_heads_q": heads, "num_heads_kv": kv_heads}
        fields |= {"g": self.batch * heads if is_plain else self.batch}
        fields |= {"seq_len_q": self.seq_q, "seq_len_k": self.seq_kv}
        fields |= {"head_dim_qk": self.head_dim, "head_dim_v": self.head_dim_v}
        if not is_plain:
            switches = o.has_scale, o.has_bias, o.transposes_bias
            names = "with-attn-scale", "with-attn-bias", "transBias"
            fields |= dict(zip(names, map(format_bool, switches)))
        return " ".join(f"-{name} {value}" for name, value in fields.items())


def find_attention_key(
    first: mx.ContractionOp, second: mx.AnyDotOp, form: Attention, transposes: Sequence[bool]
) -> AttentionKey:
    """Read the key of the attention between two products."""
    *batch, seq_q, head_dim_v = second.type.shape
    returns_lse = any(_is_lse(store.value, form) for store in form.stores)
    total, queries = math.prod(batch), _count_matrices(first.lhs)
    # Keys are split by parting the scores, or by showing the same queries several sets of keys.
    split = total // math.prod(first.type.shape[:-2]) or 1
    if split == 1 and returns_lse and _count_matrices(first.rhs) > 1 and total % queries == 0:
        split = total // queries
    total //= split
    sets = _count_matrices(second.rhs) // split or 1
    heads = kv_heads = 1
    if total > sets and total % sets == 0:
        entries = batch[0] if len(batch) > 1 and sets % batch[0] == 0 else sets
        heads, kv_heads = total // entries, sets // entries
    factors = [*_list_factors(first.result)]
    biases = [value for op, value in factors if isinstance(op, mx.AddOp)]
    mask = find_mask(first.result)
    options = AttentionOptions(
        mask.is_causal or _compares_positions(form),
        returns_lse,
        split,
        mask.window,
        mask.band,
        heads=(heads, kv_heads),
        has_scale=len(factors) > len(biases),
        has_bias=bool(biases),
        transposes_bias=any(is_transposed(x, ties_by_length=False) for x in biases),
    )
    sizes = seq_q, second.inputs[0].shape[-1] * split, first.inputs[0].shape[-1], head_dim_v
    return AttentionKey(first.inputs[0].dtype, transposes, total // heads, *sizes, options)


def _is_lse(stored: scalar.Scalar, form: Attention) -> bool:
    nodes = scalar.walk([stored])
    return form.row_sum in nodes and form.acc not in nodes


def _compares_positions(form: Attention) -> bool:
    """Tell whether a condition of the score compares a query's position with a key's."""
    for node in scalar.walk([form.score]):
        if isinstance(node, scalar.Apply) and node.op == "arith.select":
            tests = scalar.walk(node.args[:1])
            used = {
                x for t in tests if isinstance(t, scalar.Index | scalar.InRange) for x in t.vars
            }
            if used & set(form.seq_q) and used & set(form.seq_kv):
                return True
    return False


def _count_matrices(value: SSAValue) -> int:
    """Count the distinct matrices in memory that an operand's batch reads."""
    batch = shaped(value).shape[:-2]
    axes = [Var(f"b{i}", n) for i, n in enumerate(batch)]
    offset = trace_offset(value, (*(axis.expr for axis in axes), ZERO, ZERO))
    if offset is ZERO:  # It is one matrix, or one that other kernels compute.
        return 1 if _reads_argument(value) else math.prod(batch)
    return len(np.unique(offset.evaluate(dict(zip(axes, np.indices(batch, sparse=True))))))


def _reads_argument(value: SSAValue) -> bool:
    axes = (Var(f"a{i}", n).expr for i, n in enumerate(shaped(value).shape))
    return trace_offset(value, tuple(axes)) is not ZERO


def _list_factors(scores: SSAValue) -> Iterator[tuple[mx.TensorOp, SSAValue]]:
    """Yield each product and sum of the scores with an argument, up to the softmax."""
    for op, own in list_score_ops(scores):
        if isinstance(op, mx.MulOp | mx.AddOp):
            yield from ((op, x) for x in op.operands if x is not own and _reads_argument(x))
