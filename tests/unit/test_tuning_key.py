import numpy as np
import pytest
from commands import pipe, refusal
from programs import Graph

from mixr.dtypes import f16, i8


def key(text):
    return pipe("mixr-gen --emit-tuning-key -", text).rstrip("\n").split("\t")[2]


def gemm(trans_a, trans_b, g, m, n, k):
    flags = f"-transA {trans_a} -transB {trans_b}".replace("True", "true").replace("False", "false")
    return f"-t f16 -out_datatype f16 {flags} -g {g} -m {m} -n {n} -k {k}"


@pytest.mark.parametrize(
    "problem",
    [
        "-t f16 -out_datatype f16 -transA false -transB true -g 2 -m 64 -n 32 -k 16",
        "-t f16 -out_datatype f32 -transA false -transB false -g 1 -m 3 -n 5 -k 7",
        "-t i8 -out_datatype i32 -transA true -transB false -g 1 -m 3 -n 5 -k 7",
        "-t f32 -transQ true -transK false -transV true -transO true -g 3"
        " -seq_len_q 8 -seq_len_k 9 -head_dim_qk 4 -head_dim_v 5",
        "-t f16 -transA false -transB true -transC true -transO false -g 2 -m 8 -n 9 -k 4 -gemmO 5",
    ],
)
def test_a_generated_problem_has_its_own_flags_for_a_key(problem):
    operation = "attention" if "seq" in problem else "gemm_gemm" if "gemmO" in problem else "gemm"
    flags = problem.replace(" true", "=true").replace(" false", "=false")
    line = f"mixr-gen --operation {operation} {flags} --arch sm_90a --emit-tuning-key"
    assert pipe(line) == f"sm_90a\t132\t{problem}\n"


@pytest.mark.parametrize(
    "a, b, expected",
    [
        (((2, 1, 8), (8, 1, 1)), ((2, 8, 4), None), gemm(True, False, 2, 1, 4, 8)),
        (((2, 1, 8), (8, 8, 1)), ((2, 8, 1), (8, 1, 1)), gemm(False, False, 2, 1, 1, 8)),
        (((2, 6, 1), (6, 1, 6)), ((2, 1, 4), (4, 1, 1)), gemm(True, True, 2, 6, 4, 1)),
        (((2, 6, 8), (6, 1, 0)), ((2, 8, 4), (8, 1, 0)), gemm(False, False, 2, 6, 4, 8)),
        (((2, 6, 8), None), ((2, 8, 4), (0, 1, 8)), gemm(False, True, 1, 12, 4, 8)),
        (((2, 6, 8), (0, 8, 1)), ((2, 8, 4), None), gemm(False, False, 1, 6, 8, 8)),
        (((3, 2, 6, 8), None), ((3, 2, 8, 4), (32, 0, 4, 1)), gemm(False, False, 6, 6, 4, 8)),
    ],
    ids=["tie", "no-tie", "unit-k", "repeats", "shared-b", "shared-a", "partly-shared"],
)
def test_unit_and_repeated_axes(a, b, expected):
    g = Graph()
    a, b = (g.argument(shape, strides=strides) for shape, strides in (a, b))
    assert key(g.text(g.dot(a, b))) == expected


def test_layouts_are_seen_through_views_and_elementwise_work():
    g = Graph()
    a = g.reshape(g.transpose(g.argument((8, 2, 3)), 1, 2, 0), 6, 8)
    b = g.swap(g.relu(g.argument((4, 8))))
    assert key(g.text(g.dot(g.mul(g.full(2, a), a), b))) == gemm(True, True, 1, 6, 4, 8)


def attention(causal="false", lse="false", split=1, heads=(1, 1), g=2, factors="false " * 3):
    scale, bias, transposed = factors.split()
    return (
        f"-t f16 -transQ false -transK false -transV false -transO false -causal {causal}"
        f" -return_lse {lse} -split_kv {split} -num_heads_q {heads[0]} -num_heads_kv {heads[1]}"
        f" -g {g} -seq_len_q 8 -seq_len_k 12 -head_dim_qk 4 -head_dim_v 5"
        f" -with-attn-scale {scale} -with-attn-bias {bias} -transBias {transposed}"
    )


SIZES = "-op attention -t f16 -g 2 -seq_len_q 8 -seq_len_k 12 -head_dim_qk 4 -head_dim_v 5"


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("-causal", attention(causal="true")),
        ("-return_lse", attention(lse="true")),
        ("-sliding_window_size 4", attention(split="1 -sliding_window_size 4")),
        ("-causal -causal_look_back 2", attention(causal="true", split="1 -causal_look_back 2")),
        ("-return_lse -split_kv 3", attention(lse="true", split=3)),
        ("-num_heads_q 4", attention(heads=(4, 1))),
        ("-with-attn-scale", attention(factors="true false false")),
        ("-with-attn-bias -transBias", attention(factors="false true true")),
    ],
)
def test_kinds_of_attention_are_told_apart_by_flags_and_by_ops(flags, expected):
    text = pipe(f"mixr-gen {SIZES} {flags}")
    assert key(text) == key(text.replace("mixr.problem", "unread")) == expected


def test_a_key_has_the_stated_sizes_and_window():
    text = pipe(f"mixr-gen {SIZES} -split_kv 5 -return_lse -sliding_window_size 4")
    assert key(text) == attention(lse="true", split="5 -sliding_window_size 4")


@pytest.mark.parametrize("how", ["where", "add"])
def test_a_causal_mask_is_seen_in_a_literal(how):
    def find_key(hidden):
        g = Graph()
        scores = g.dot(g.argument((2, 8, 4)), g.argument((2, 4, 12)))
        if how == "add":
            bias = g.literal(np.where(hidden, -np.inf, 0), f16)
            scores = g.add(scores, g.broadcast(bias, (2, 8, 12)))
        else:
            condition = g.broadcast(g.literal(hidden, i8), (2, 8, 12))
            scores = g.where(condition, g.full(-np.inf, scores), scores)
        return key(g.text(g.dot(g.softmax(scores, axis=2), g.argument((2, 12, 5)))))

    assert find_key(np.triu(np.ones((8, 12)), 1)) == attention(causal="true")
    assert "-causal" not in find_key(np.eye(8, 12))


def test_grouped_heads_are_counted_by_the_axes_of_a_module():
    g = Graph()

    def share(x, *sides):
        return g.reshape(g.broadcast(x, (2, 2, 3, *sides)), 2, 6, *sides)

    q, k, v = g.argument((2, 6, 8, 4)), g.argument((2, 2, 1, 4, 12)), g.argument((2, 2, 1, 12, 5))
    out = g.dot(g.softmax(g.dot(q, share(k, 4, 12)), axis=3), share(v, 12, 5))
    assert key(g.text(out)) == attention(heads=(6, 2))


def test_a_convolution():
    line = "mixr-gen -p -t f16 -in_layout nhwc -padding_h 1 -conv_stride_w 2 --emit-tuning-key"
    assert pipe(line).endswith(
        "\tconvfp16 -F 1 -f GNC01 -I N01GC -O NGC01 -n 128 -c 8 -H 32 -W 32 -k 128"
        " -y 3 -x 3 -p 1 -q 0 -u 1 -v 2 -l 1 -j 1 -g 1\n"
    )


def test_a_function_with_nothing_to_tune():
    g = Graph()
    text = g.text(g.relu(g.argument([4])))
    assert "no dot or convolution" in refusal("mixr-gen --emit-tuning-key -", text)


@pytest.mark.parametrize(
    "operation, direction", [("conv", 1), ("conv_bwd_data", 2), ("conv_bwd_weight", 4)]
)
@pytest.mark.parametrize(
    "stages", ["", "| mixr-gen - --clone-harness | mixr-driver -kernel-pipeline highlevel"]
)
def test_each_direction_has_the_forward_sizes_and_the_layouts(operation, direction, stages):
    flags = (
        "-t bf16 -batchsize 5 -g 2 -in_channels 8 -out_channels 6 -in_h 17 -in_w 19 -fil_h 3 -fil_w 2"
        " -padding_h 1 -conv_stride_w 2 -dilation_h 3"
        " -fil_layout kyxc -in_layout nhwc -out_layout nhwk"
    )
    assert key(pipe(f"mixr-gen --operation {operation} {flags} {stages}")) == (
        f"convbfp16 -F {direction} -f GN01C -I N01GC -O N01GC -n 5 -c 8 -H 17 -W 19 -k 6"
        " -y 3 -x 2 -p 1 -q 0 -u 1 -v 2 -l 3 -j 1 -g 2"
    )


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    "flags, start",
    [
        ("-t fp8_fp8", "convfp8_fp8 -F 1 "),
        ("-t bf8", "convbf8_bf8 -F 1 "),
        ("-fil_dtype bf8 -in_dtype fp8", "convfp8_bf8 -F 1 "),
        ("-t fp8_fp8 --operation conv_bwd_weight", "convfp8_fp8 -F 4 "),
        ("-t i8", "convint8 -F 1 "),
        ("-t fp8_fp8 --operation gemm", "-t fp8_fp8 -out_datatype f32 "),
        ("-t bf8_fp8 --operation gemm", "-t bf8_fp8 -out_datatype f32 "),
    ],
)
def test_types_of_eight_bits(flags, start, arch):
    assert key(pipe(f"mixr-gen -p --arch {arch} {flags}")).startswith(start)


@pytest.mark.parametrize("flags", ["-t f16 -in_layout nhwc", "-t fp8_bf8", "-op conv_bwd_data"])
def test_a_convolution_read_from_its_ops_has_the_key_that_its_flags_state(flags):
    text = pipe(f"mixr-gen -p -padding_w 2 -conv_stride_h 2 -dilation_w 3 {flags}")
    assert "mixr.problem" in text and key(text.replace("mixr.problem", "unread")) == key(text)
