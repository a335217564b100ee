"""Build softmax(Q K * scale + bias) V, with masks, shared heads and split keys."""

import math

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, i8, i32
from mixr.frontend.graph_builder import GraphBuilder
from mixr.support.errors import Error
from mixr.tools.command import Flags, parse_integers, parse_positive
from mixr.tools.rocmlir.problems.problem import GeneratedProblem
from mixr.transforms.harness import GIVEN_VALUES


def add_flags(flags: Flags) -> None:
    for name in "num_heads_q", "num_heads_kv", "split_kv":
        flags.value(name, "attention (default 1)", type=parse_positive, default=1, metavar="N")
    flags.switch("with-attn-scale", "multiply the scores by a further argument")
    flags.switch("with-attn-bias", "add a further argument to the scores")
    flags.switch("causal", "a query sees no later key")
    flags.switch("return_lse", "also return each row's log-sum-exp")
    flags.value(
        "current_seq_len",
        "the last key that counts, for each batch entry",
        type=parse_integers,
        metavar="LIST",
    )


def build_attention(problem: GeneratedProblem) -> list[SSAValue]:
    g, given = problem.graph, problem.given
    batch, heads, kv_heads, split = (
        given.groups,
        given.num_heads_q,
        given.num_heads_kv,
        given.split_kv,
    )
    names = "seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v"
    seq_q, seq_kv, head_dim, head_dim_v = map(problem.require_size, names)
    real = f16 if problem.first is i8 else problem.first
    if not real.is_float or real.bits < 16:
        raise Error(f"attention takes -t f32, f16, bf16 or i8, not {real}")
    if heads % kv_heads:
        raise Error(f"-num_heads_q {heads} is not a multiple of -num_heads_kv {kv_heads}")
    if seq_kv % split:
        raise Error(f"-seq_len_k {seq_kv} is not a multiple of -split_kv {split}")

    def repeat_for_heads(x: SSAValue) -> SSAValue:
        sides = shaped(x).shape[1:]
        x = g.broadcast(g.reshape(x, -1, 1, *sides), (batch * kv_heads, heads // kv_heads, *sides))
        return g.reshape(x, batch * heads, *sides)

    q = problem.add_matrix("Q", problem.first, batch * heads, seq_q, head_dim)
    k = repeat_for_heads(problem.add_matrix("K", problem.first, batch * kv_heads, head_dim, seq_kv))
    v = repeat_for_heads(problem.add_matrix("V", real, batch * kv_heads, seq_kv, head_dim_v))
    scores = problem.contract("dot", q, k, last=False)
    if problem.first is i8:
        zero_point, step = g.argument((1, 1, 1), i8), g.argument((1, 1, 1), real)
        scores = g.op("dequantizelinear", scores, step, zero_point)
    scores = _adjust_scores(problem, scores)
    if split > 1:
        parts = g.transpose(g.reshape(scores, -1, seq_q, split, seq_kv // split), 0, 2, 1, 3)
        scores = g.reshape(parts, -1, seq_q, seq_kv // split)
        v = g.reshape(v, -1, seq_kv // split, head_dim_v)

    row_max = g.op("reduce_max", scores, axes=[2])
    weights = g.op("exp", g.op("sub", scores, row_max))
    row_sum = g.op("reduce_sum", weights, axes=[2])
    out = g.op("dot", g.op("div", weights, row_sum), v, dtype=problem.choose_last_type(real))
    lse = g.op("add", g.op("log", row_sum), row_max)
    if split > 1 and (given.causal or given.current_seq_len):
        # A part whose keys are all masked has NaNs, and must add nothing when the parts are merged.
        out = _select(g, g.op("equal", out, out), out, _fill_like(g, 0, out))
        lse = _select(g, g.op("equal", row_max, _fill_like(g, -math.inf, row_max)), row_max, lse)
    out = problem.apply_trans("O", problem.convert_to_result(out))
    return [g.reshape(lse, -1, seq_q), out] if given.return_lse else [out]


def _adjust_scores(problem: GeneratedProblem, scores: SSAValue) -> SSAValue:
    g, given, type = problem.graph, problem.given, shaped(scores)
    for kind, wanted in ("mul", given.with_attn_scale), ("add", given.with_attn_bias):
        if wanted:
            scores = g.op(kind, scores, g.argument(type.shape, type.dtype))
    if given.causal:
        scores = _mask_after(g, scores, g.literal(np.arange(type.shape[1])[:, None], i32))
    if lengths := given.current_seq_len:
        batch = given.groups
        if len(lengths) != batch or min(lengths) < 0:
            raise Error(f"-current_seq_len needs {batch} key positions, one for each of -g")
        problem.attributes[GIVEN_VALUES] = [len(g.block.args), *lengths]
        last = g.reshape(g.argument([batch], i32), batch, 1)
        last = g.broadcast(last, (batch, given.num_heads_q))
        scores = _mask_after(g, scores, g.reshape(last, -1, 1, 1))
    return scores


def _mask_after(g: GraphBuilder, scores: SSAValue, last: SSAValue) -> SSAValue:
    shape = shaped(scores).shape
    keys = g.broadcast(g.literal(np.arange(shape[2]), i32), shape)
    later = g.op("greater", keys, g.broadcast(last, shape))
    return _select(g, later, _fill_like(g, -math.inf, scores), scores)


def _select(
    g: GraphBuilder, condition: SSAValue, chosen: SSAValue, otherwise: SSAValue
) -> SSAValue:
    return g.op("where", g.op("convert", condition, dtype=i8), chosen, otherwise)


def _fill_like(g: GraphBuilder, value: float, like: SSAValue) -> SSAValue:
    return g.broadcast(g.literal(value, shaped(like).dtype), shaped(like).shape)
