import pytest
from commands import pipe, refusal
from programs import Graph


def key(text):
    return pipe("mixr-gen --emit-tuning-key -", text).rstrip("\n").split("\t")[2]


def gemm(trans_a, trans_b, g, m, n, k):
    flags = f"-transA {trans_a} -transB {trans_b}".replace("True", "true").replace("False", "false")
    return f"-t f16 -out_datatype f16 {flags} -g {g} -m {m} -n {n} -k {k}"


@pytest.mark.parametrize(
    "problem",
    [
        "-t f16 -out_datatype f16 -transA false -transB true -g 2 -m 64 -n 32 -k 16",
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
