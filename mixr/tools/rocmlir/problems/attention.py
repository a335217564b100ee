"""Build softmax(Q K * scale + bias) V, with masks, shared heads and split keys."""

import math

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, i8, i32
from mixr.frontend.graph_builder import GraphBuilder
from mixr.support.errors import Error
from mixr.tools.command import Flags, parse_integers, parse_positive
from mixr.tools.rocmlir.attention_key import AttentionKey, AttentionOptions
from mixr.tools.rocmlir.problems.pages import PagedCache
from mixr.tools.rocmlir.problems.problem import GeneratedProblem
from mixr.tools.rocmlir.tuning_key import STATED_PROBLEM


def add_flags(flags: Flags) -> None:
    for name in "num_heads_q", "num_heads_kv", "split_kv":
        flags.value(name, "attention (default 1)", type=parse_positive, default=1, metavar="N")
    flags.switch("with-attn-scale", "multiply the scores by a further argument")
    flags.switch("with-attn-bias", "add a further argument to the scores")
    flags.switch("transBias", "the bias has its last two axes swapped in memory")
    flags.switch("causal", "a query sees no later key")
    flags.switch("return_lse", "also return each row's log-sum-exp")
    for names, help in [
        ("current_seq_len last_valid_kv_index", "the last key that counts, for each batch entry"),
        ("prefix_offset", "a query sees so many later keys, for each batch entry"),
    ]:
        flags.value(names, help, type=parse_integers, metavar="LIST")
    for names, help in [
        ("sliding_window_size sliding_window_look_back", "the keys that count before the last"),
        ("causal_look_back", "the keys that a query sees before its own"),
    ]:
        flags.value(names, help, type=int, metavar="N")


def build_attention(problem: GeneratedProblem) -> list[SSAValue]:
    return _Attention(problem).build()


class _Attention:
    """With `-split_kv`, the keys are padded so that all parts have one length, and the padding is masked."""

    def __init__(self, problem: GeneratedProblem):
        self.problem, self.graph, given = problem, problem.graph, problem.given
        self.batch, self.split = given.groups, given.split_kv
        self.heads, self.kv_heads = given.num_heads_q, given.num_heads_kv
        if self.heads % self.kv_heads:
            raise Error(
                f"-num_heads_q {self.heads} is not a multiple of -num_heads_kv {self.kv_heads}"
            )
        names = "seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v"
        self.seq_q, self.seq_kv, self.head_dim, self.head_dim_v = map(problem.require_size, names)
        self.padding = -self.seq_kv % self.split
        self.real = f16 if problem.first is i8 else problem.first
        if not self.real.is_float or self.real.bits < 16:
            raise Error(f"attention takes -t f32, f16, bf16 or i8, not {self.real}")
        if given.transBias and not given.with_attn_bias:
            raise Error("-transBias needs -with-attn-bias")
        self.is_causal = bool(given.causal or given.prefix_offset)
        self.window = _read_distance("sliding_window_size", given.sliding_window_size)
        self.band = _read_distance("causal_look_back", given.causal_look_back)
        if self.band and (given.prefix_offset or not given.causal):
            raise Error("-causal_look_back needs -causal, and no -prefix_offset")
        self.last_keys = given.current_seq_len
        if self.window and not self.last_keys:
            self.last_keys = [self.seq_kv - 1] * self.batch

    def build(self) -> list[SSAValue]:
        problem, g, given = self.problem, self.graph, self.problem.given
        q = problem.add_matrix(
            "Q", problem.first, self.batch * self.heads, self.seq_q, self.head_dim
        )
        k, v, factors = self._add_operands()
        scores = problem.contract("dot", q, self._repeat_for_heads(self._pad_keys(k, 2)), False)
        v = self._repeat_for_heads(self._pad_keys(v, 1))
        scores = self._mask(self._adjust(scores, factors), factors)
        if self.split > 1:
            part = (self.seq_kv + self.padding) // self.split
            parts = g.transpose(g.reshape(scores, -1, self.seq_q, self.split, part), 0, 2, 1, 3)
            scores = g.reshape(parts, -1, self.seq_q, part)
            v = g.reshape(v, -1, part, self.head_dim_v)

        row_max = g.op("reduce_max", scores, axes=[2])
        weights = g.op("exp", g.op("sub", scores, row_max))
        row_sum = g.op("reduce_sum", weights, axes=[2])
        dtype = problem.choose_last_type(self.real)
        out = g.op("dot", g.op("div", weights, row_sum), v, dtype=dtype)
        lse = g.op("add", g.op("log", row_sum), row_max)
        if self._may_mask_whole_rows():
            # Such a row has NaNs, and must add nothing when the parts are merged.
            out = _select(g, g.op("equal", out, out), out, _fill_like(g, 0, out))
            is_empty = g.op("equal", row_max, _fill_like(g, -math.inf, row_max))
            lse = _select(g, is_empty, row_max, lse)
        self._state_key()
        out = problem.store_matrix(["O"], out)
        return [g.reshape(lse, -1, self.seq_q), out] if given.return_lse else [out]

    def _add_operands(self) -> tuple[SSAValue, SSAValue, dict[str, SSAValue]]:
        """Add the arguments after Q, and return K, V, and by name those that change the scores."""
        problem, g, heads = self.problem, self.graph, self.batch * self.kv_heads
        if not problem.given.paged_attention:
            k = problem.add_matrix("K", problem.first, heads, self.head_dim, self.seq_kv)
            v = problem.add_matrix("V", self.real, heads, self.seq_kv, self.head_dim_v)
            return k, v, self._add_factors()
        shape = self.batch, self.kv_heads, self.seq_kv
        keys = PagedCache(problem, problem.first, *shape, self.head_dim)
        values = PagedCache(problem, self.real, *shape, self.head_dim_v)
        factors = self._add_factors()  # The tables come last, so that no other argument moves.
        return g.transpose(keys.gather(), 0, 2, 1), values.gather(), factors

    def _add_factors(self) -> dict[str, SSAValue]:
        problem, g, given = self.problem, self.graph, self.problem.given
        shape, found = (self.batch * self.heads, self.seq_q, self.seq_kv), {}
        if problem.first is i8:
            found["zero_point"] = g.argument((1, 1, 1), i8)
            found["step"] = g.argument((1, 1, 1), self.real)
        if given.with_attn_scale:
            found["scale"] = g.argument(shape, self.real)
        if given.with_attn_bias:
            found["bias"] = problem.add_matrix("Bias", self.real, *shape)
        for flag, values in [
            ("current_seq_len", self.last_keys),
            ("prefix_offset", given.prefix_offset),
        ]:
            if values and (
                len(values) != self.batch or not 0 <= min(values) <= max(values) < 2**30
            ):
                raise Error(f"-{flag} needs {self.batch} key positions, one for each of -g")
            if values:
                found[flag] = problem.add_listed_argument(np.array(values), i32)
        return found

    def _repeat_for_heads(self, x: SSAValue) -> SSAValue:
        g, (count, *sides) = self.graph, shaped(x).shape
        x = g.broadcast(g.reshape(x, -1, 1, *sides), (count, self.heads // self.kv_heads, *sides))
        return g.reshape(x, self.batch * self.heads, *sides)

    def _pad_keys(self, x: SSAValue, axis: int) -> SSAValue:
        if not self.padding:
            return x
        highs = [self.padding if i == axis else 0 for i in range(3)]
        return self.graph.op("pad", x, self.graph.literal(0, shaped(x).dtype), pads=[0] * 3 + highs)

    def _adjust(self, scores: SSAValue, factors: dict[str, SSAValue]) -> SSAValue:
        if "step" in factors:
            scores = self.graph.op(
                "dequantizelinear", scores, factors["step"], factors["zero_point"]
            )
        for kind, name in ("mul", "scale"), ("add", "bias"):
            if name in factors:
                scores = self.graph.op(kind, scores, self._pad_keys(factors[name], 2))
        return scores

    def _mask(self, scores: SSAValue, factors: dict[str, SSAValue]) -> SSAValue:
        g, shape = self.graph, shaped(scores).shape

        def spread(per_batch: SSAValue) -> SSAValue:
            per_head = g.broadcast(g.reshape(per_batch, self.batch, 1), (self.batch, self.heads))
            return g.broadcast(g.reshape(per_head, -1, 1, 1), shape)

        def go_back(position: SSAValue, distance: int) -> SSAValue:
            return g.op("sub", position, _fill_like(g, distance, position))

        firsts, lasts = [], []
        if self.is_causal:
            own = g.broadcast(g.literal(np.arange(self.seq_q)[:, None], i32), shape)
            offsets = factors.get("prefix_offset")
            lasts.append(g.op("add", own, spread(offsets)) if offsets else own)
            firsts += [go_back(own, self.band)] if self.band else []
        if self.last_keys:
            lasts.append(last := spread(factors["current_seq_len"]))
            firsts += [go_back(last, self.window)] if self.window else []
        if self.padding:
            lasts.append(g.broadcast(g.literal(self.seq_kv - 1, i32), shape))
        if lasts:
            keys = g.broadcast(g.literal(np.arange(shape[2]), i32), shape)
            for pair in [*((keys, x) for x in lasts), *((x, keys) for x in firsts)]:
                hidden = _fill_like(g, -math.inf, scores)
                scores = _select(g, g.op("greater", *pair), hidden, scores)
        return scores

    def _may_mask_whole_rows(self) -> bool:
        if self.split > 1:
            has_empty_part = self.padding * self.split >= self.seq_kv + self.padding
            return bool(self.is_causal or self.last_keys or has_empty_part)
        if self.band and (self.last_keys or self.seq_q - self.band > self.seq_kv):
            return True
        return bool(self.window) and (
            self.is_causal or max(self.last_keys) - self.window >= self.seq_kv
        )

    def _state_key(self) -> None:
        """Record the tuning key, since the graph's sizes may be padded."""
        given = self.problem.given
        options = AttentionOptions(
            self.is_causal,
            given.return_lse,
            self.split,
            self.window,
            self.band,
            (self.heads, self.kv_heads),
            given.with_attn_scale,
            given.with_attn_bias,
            given.transBias,
        )
        transposes = [getattr(given, f"trans{name}") for name in "QKVO"]
        sizes = self.batch, self.seq_q, self.seq_kv, self.head_dim, self.head_dim_v
        key = AttentionKey(self.problem.first, transposes, *sizes, options)
        self.problem.attributes[STATED_PROBLEM] = str(key)


def _read_distance(flag: str, value: int | None) -> int:
    """Return how far a window reaches back, or 0 for none, which rocMLIR also writes as -1."""
    if not -1 <= (value or 0) < 2**30:
        raise Error(f"-{flag} {value} is not a number of keys")
    return max(value or 0, 0)


def _select(
    g: GraphBuilder, condition: SSAValue, chosen: SSAValue, otherwise: SSAValue
) -> SSAValue:
    return g.op("where", g.op("convert", condition, dtype=i8), chosen, otherwise)


def _fill_like(g: GraphBuilder, value: float, like: SSAValue) -> SSAValue:
    return g.broadcast(g.literal(value, shaped(like).dtype), shaped(like).shape)
