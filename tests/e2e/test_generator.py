"""Generated problems, against the harness's reference and against maths written out here."""

import itertools
import re

import numpy as np
import pytest
from commands import pipe, printed, refusal, run, runner

import mixr
from mixr.tools.rocmlir import gen

SMALL_INTEGERS = "-rand 1 -rand_min_int -2 -rand_max_int 3"
"""Every type holds these and their sums, so results are exact."""


def buffers(flags, device=None, fill=SMALL_INTEGERS):
    """The flat arguments and then the results of a problem that passes its check."""
    target, last = (device.target, runner(device)) if device else ("cpu", "mixr-runner")
    output = pipe(f"mixr-gen --arch {target} {flags} {fill} -pv -pi -pr | mixr-driver -c | {last}")
    assert output.startswith("[1 1 1]\n")
    return printed(output)


def matrix(flat, flags, name, batch, rows, columns):
    if f"-trans{name}" in flags.split():
        return flat.reshape(batch, columns, rows).swapaxes(1, 2)
    return flat.reshape(batch, rows, columns)


@pytest.mark.parametrize("flags", ["", "-transA", "-transB -transC", "-transA=false -transB"])
def test_gemm_layouts(flags):
    a, b, c = buffers(f"--operation gemm -g 2 -m 5 -n 7 -k 3 {flags}")
    expected = matrix(a, flags, "A", 2, 5, 3) @ matrix(b, flags, "B", 2, 3, 7)
    np.testing.assert_array_equal(matrix(c, flags, "C", 2, 5, 7), expected)


@pytest.mark.parametrize("flags", ["-transO=True", "-transO -transC"])
def test_a_gemms_result_is_also_called_o(flags):
    plain, swapped = (pipe(f"mixr-gen --operation gemm -p {x}") for x in ("", "-transC"))
    assert pipe(f"mixr-gen --operation gemm -p {flags}") == swapped != plain


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "flags, types",
    [
        ("-t f16", "f16 f16 f16"),
        ("-t bf16 -out_datatype f32", "bf16 bf16 f32"),
        ("-t i8", "i8 i8 i32"),
        ("-t i8 -c_dtype i8", "i8 i8 i8"),
        ("-t fp8_bf8", "f8E4M3FN f8E5M2 f32"),
        ("-t f4E2M1FN", "f4E2M1FN f4E2M1FN f32"),
        ("-ta f32 -tb f16", "f32 f16 f32"),
    ],
)
def test_gemm_types(flags, types, device):
    problem = f"--operation gemm -m 20 -n 24 -k 16 {flags}"
    signature = pipe(f"mixr-gen {problem}").splitlines()[1]
    assert [part.split(",")[0].split("x")[3] for part in signature.split("<")[1:]] == types.split()
    a, b, c = buffers(problem, device)
    np.testing.assert_array_equal(c.reshape(20, 24), a.reshape(20, 16) @ b.reshape(16, 24))


def test_fp8_has_no_negative_zero_on_gfx942():
    text = pipe("mixr-gen --operation gemm -p -t fp8_bf8 --arch gfx942")
    assert "1x1024x769xf8E4M3FNUZ" in text and "1x769x512xf8E5M2FNUZ" in text


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_wider_result_is_not_rounded_to_the_operands_type(dtype):
    a, b, c = buffers(
        f"--operation gemm -m 2 -n 2 -k 64 -t {dtype} -out_datatype f32",
        fill="-rand 1 -rand_min_int 30 -rand_max_int 60",
    )
    np.testing.assert_array_equal(c.reshape(2, 2), a.reshape(2, 64) @ b.reshape(64, 2))


@pytest.mark.parametrize("operation", gen.problems.OPERATIONS)
def test_only_the_last_product_gives_the_wider_result(operation):
    text = pipe(f"mixr-gen --operation {operation} -p -t f16 -out_datatype f32")
    *others, last = re.findall(r"migraphx\.\w*(?:dot|convolution) .* -> <[\dx]+(\w+),", text)
    assert last == "f32" and set(others) <= {"f16"} and "migraphx.convert" not in text


def test_atomic_add_adds_to_the_old_result():
    flags = "--operation gemm -g 2 -m 5 -n 7 -k 3 -t i8 -transC --store-method atomic_add"
    a, b, old, new = buffers(flags)
    expected = a.reshape(2, 5, 3) @ b.reshape(2, 3, 7) + matrix(old, flags, "C", 2, 5, 7)
    assert old.any()
    np.testing.assert_array_equal(matrix(new, flags, "C", 2, 5, 7), expected)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "flags",
    ["-t f4E2M1FN -transB -transScaleB", "-t fp8 -scale_a_dtype f32 -transScaleA"],
)
def test_a_scaled_gemm(flags):
    problem = f"--operation gemm --scaledGemm -quantBlockSize 4 -g 2 -m 5 -n 7 -k 12 {flags}"
    a, b, a_scale, b_scale, c = buffers(problem)
    assert set(b_scale) >= {1, 2} and b_scale.min() >= 0  # A power of two has no sign.
    a = a.reshape(2, 5, 12) * matrix(a_scale, flags, "ScaleA", 2, 5, 3).repeat(4, 2)
    b = matrix(b, flags, "B", 2, 12, 7) * matrix(b_scale, flags, "ScaleB", 2, 3, 7).repeat(4, 1)
    np.testing.assert_allclose(c.reshape(2, 5, 7), a @ b, atol=1e-30)


@pytest.mark.parametrize(
    "flags, same",
    [
        ("-p --pv-f64", "-p -pv"),
        ("-p --verifier mlir-strict --reverse_grid", "-p -pv"),
        ("-p -pv -atol 0.1", "-p -pv -absDiff_threshold 0.1"),
        ("-p -out_layout hwcgn", "-p -out_layout hwkgn"),
        ("-p -fil_layout kc012 -in_layout nc012 -out_layout nk012", "-p -in_d 1 -fil_d 1"),
        ("-p -in_h 2 -conv_stride_h 2", "-p -in_h 2 -conv_stride_h 2 -padding_h_r 1"),
        ("-p -t bf8 -force-f8-types fnuz", "-p -t f8E5M2FNUZ"),
        ("-p -op attention -seq_len 8", "-p -op attention -seq_len_q 8 -seq_len_k 8"),
        (
            "-p -op attention -sliding_window_look_back 4",
            "-p -op attention -sliding_window_size 4 -last_valid_kv_index 1023",
        ),
    ],
)
def test_two_spellings_give_one_module(flags, same):
    assert pipe(f"mixr-gen {flags}") == pipe(f"mixr-gen {same}")


def test_gemm_gemm(device):
    flags = "--operation gemm_gemm -t f16 -g 2 -m 9 -n 8 -k 4 -gemmO 6 -transC -transO"
    a, b, c, out = buffers(flags, device)
    expected = a.reshape(2, 9, 4) @ b.reshape(2, 4, 8) @ matrix(c, flags, "C", 2, 8, 6)
    np.testing.assert_array_equal(matrix(out, flags, "O", 2, 9, 6), expected)
    assert len(device.compile(pipe(f"mixr-gen {flags}")).kernels) == 1


class Convolution:
    """Two images, and 2 channels to 3 in each group. Axes are in the order g k c, n g c, n g k."""

    def __init__(self, groups, image, taps, strides, dilations, lows, highs):
        self.axes = list(zip(image, taps, strides, dilations, lows, highs))
        result = [(n + lo + hi - d * (t - 1) - 1) // s + 1 for n, t, s, d, lo, hi in self.axes]
        self.sizes = {
            "fil": dict(zip("gkc012", [groups, 3, 2, *taps])),
            "in": dict(zip("ngc012", [2, groups, 2, *image])),
            "out": dict(zip("ngk012", [2, groups, 3, *result])),
        }
        self.flags = (
            f"-batchsize 2 -g {groups} -in_channels {2 * groups} -out_channels {3 * groups}"
        )
        for a, (n, t, s, d, lo, hi) in zip("hwd", self.axes):
            self.flags += f" -in_{a} {n} -fil_{a} {t} -conv_stride_{a} {s} -dilation_{a} {d}"
            self.flags += f" -padding_{a}_l {lo} -padding_{a}_r {hi}"

    def tensor(self, flat, name, layout):
        sizes = self.sizes[name]
        return flat.reshape([sizes[a] for a in layout]).transpose([layout.index(a) for a in sizes])

    def expected(self, written, given):
        """Each tensor is a sum over the same (tap, input pixel, output pixel) triples."""
        result = np.zeros(list(self.sizes[written].values()))
        along = [
            [(t, o * s + t * d - lo, o) for t in range(taps) for o in range(count)]
            for (_, taps, s, d, lo, _), count in zip(
                self.axes, list(self.sizes["out"].values())[3:]
            )
        ]
        letters = {"fil": "gkc", "in": "ngc", "out": "ngk"}
        for triples in itertools.product(*along):
            at = dict(zip(letters, zip(*triples)))
            if all(0 <= i < axis[0] for i, axis in zip(at["in"], self.axes)):
                formula = ",".join(letters[name] for name in given) + "->" + letters[written]
                factors = [tensor[(..., *at[name])] for name, tensor in given.items()]
                result[(..., *at[written])] += np.einsum(formula, *factors)
        return result


FLAT = Convolution(2, [8, 7], [3, 2], [2, 1], [1, 2], [1, 0], [1, 2])
SOLID = Convolution(1, [4, 5, 6], [2, 3, 2], [1, 2, 3], [2, 1, 1], [0, 1, 0], [1, 1, 0])
BUFFERS = {
    "conv": ("fil", "in", "out"),
    "conv_bwd_data": ("fil", "out", "in"),
    "conv_bwd_weight": ("in", "out", "fil"),
}


def check_convolution(conv, operation, flags, layouts, device=None):
    layouts = dict(zip(("fil", "in", "out"), layouts.split()))
    flats = buffers(f"--operation {operation} {conv.flags} {flags}", device)
    names = BUFFERS[operation.replace("2d", "")]
    tensors = {name: conv.tensor(flat, name, layouts[name]) for name, flat in zip(names, flats)}
    actual = tensors.pop(names[2])
    np.testing.assert_array_equal(actual, conv.expected(names[2], tensors))


@pytest.mark.quick(2)
@pytest.mark.parametrize("operation", BUFFERS)
@pytest.mark.parametrize(
    "conv, flags, layouts",
    [
        (FLAT, "", "gkc01 ngc01 ngk01"),
        (FLAT, "-fil_layout kyxc -in_layout nhwc -out_layout nhwk", "gk01c n01gc n01gk"),
        (FLAT, "-fil_layout 01gck -in_layout chwn -out_layout NGK01", "01gck gc01n ngk01"),
        (SOLID, "", "gkc012 ngc012 ngk012"),
        (SOLID, "-in_layout n012gc -out_layout ngkdhw", "gkc012 n012gc ngk201"),
    ],
    ids=["default", "channels-last", "mixed", "3d", "3d-mixed"],
)
def test_convolution_layouts(operation, conv, flags, layouts):
    check_convolution(conv, operation, flags, layouts)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "operation, dtype",
    [("conv2d", "i8"), ("conv", "fp8"), ("conv_bwd_data", "i8"), ("conv2d_bwd_weight", "f16")],
)
def test_convolution_types(operation, dtype, device):
    check_convolution(FLAT, operation, f"-t {dtype}", "gkc01 ngc01 ngk01", device)


@pytest.mark.quick(1)
def test_conv_gemm(device):
    conv = Convolution(1, [6, 5], [3, 3], [1, 1], [1, 1], [1, 1], [1, 1])
    flags = f"--operation conv_gemm -t f16 {conv.flags} -gemmO 5"
    w, x, c, out = buffers(flags, device)
    given = {"fil": conv.tensor(w, "fil", "gkc01"), "in": conv.tensor(x, "in", "ngc01")}
    pixels = conv.expected("out", given).transpose(0, 3, 4, 1, 2).reshape(-1, 3)
    np.testing.assert_array_equal(out.reshape(-1, 5), pixels @ c.reshape(3, 5))
    assert len(device.compile(pipe(f"mixr-gen {flags}")).kernels) == 1


ATTENTION = "--operation attention -g 2 -seq_len_q 10 -seq_len_k 12 -head_dim_qk 8 -head_dim_v 4"
# Signed sums cancel, so a relative bound means nothing. The RMS bound stays at its default.
SIGNED_FLOATS = "-rand 1 -rand_type float -rand_min -1 -rand_max 1 -relDiff_threshold 100"


def attention(flags, flats, heads=1, shared=1, split=1):
    """The results that `flags` describe, and those that were printed."""
    if "-paged-attention" in flags:
        q, k, v, *others, k_table, v_table, out = flats
        assert sorted(k_table) == list(range(len(k_table))) != list(k_table) != list(v_table)
        k, v = (
            pool.reshape(len(table), -1)[table.astype(int)].reshape(2, -1)[:, : shared * 12 * width]
            for pool, table, width in [(k, k_table, 8), (v, v_table, 4)]
        )
        flats = q, k.reshape(-1, 12, 8).swapaxes(1, 2), v, *others, out
    flats = iter(flats)
    q = matrix(next(flats), flags, "Q", 2 * heads, 10, 8)
    k = matrix(next(flats), flags, "K", 2 * shared, 8, 12).repeat(heads // shared, 0)
    v = matrix(next(flats), flags, "V", 2 * shared, 12, 4).repeat(heads // shared, 0)
    scores, query, key = q @ k, np.arange(10)[:, None], np.arange(12)
    if "-t i8" in flags:
        scores = (scores - next(flats)) * next(flats)
    if "-with-attn-scale" in flags:
        scores *= next(flats).reshape(scores.shape)
    if "-with-attn-bias" in flags:
        scores += matrix(next(flats), flags, "Bias", *scores.shape)
    weights = np.exp(scores)
    if "-causal" in flags:
        weights *= key <= query
    if "-causal_look_back 2" in flags:
        weights *= key >= query - 2
    if "-current_seq_len" in flags:
        last = next(flats).repeat(heads)[:, None, None]
        weights *= (key <= last) & (key >= (last - 3 if "-sliding_window_size 3" in flags else 0))
    if "-prefix_offset" in flags:
        weights *= key <= query + next(flats).repeat(heads)[:, None, None]
    weights = np.pad(weights, [(0, 0), (0, 0), (0, -12 % split)])
    v = np.pad(v, [(0, 0), (0, -12 % split), (0, 0)])
    weights = weights.reshape(2 * heads, 10, split, -1).swapaxes(1, 2)
    sums = weights.sum(-1, keepdims=True)
    out = weights / np.where(sums, sums, 1) @ v.reshape(2 * heads, split, -1, 4)
    with np.errstate(divide="ignore"):
        expected = [np.log(sums).ravel()] * ("-return_lse" in flags) + [out.reshape(-1, 10, 4)]
    *actual, last = flats
    return expected, [*actual, matrix(last, flags, "O", 2 * heads * split, 10, 4)]


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "flags, counts",
    [
        ("", {}),
        ("-transQ -transK -transV -transO", {}),
        ("-with-attn-scale -with-attn-bias", {}),
        ("-causal -return_lse", {}),
        ("-current_seq_len 3,11 -num_heads_q 4 -num_heads_kv 2", {"heads": 4, "shared": 2}),
        ("-split_kv 3 -return_lse -num_heads_q 2", {"heads": 2, "split": 3}),
        ("-split_kv 3 -return_lse -causal -current_seq_len 2,9", {"split": 3}),
        ("-split_kv 5 -return_lse -with-attn-bias -transBias", {"split": 5}),
        ("-sliding_window_size 3 -current_seq_len 2,9 -causal -return_lse", {}),
        ("-prefix_offset 1,4 -current_seq_len 11,6 -num_heads_q 2", {"heads": 2}),
        ("-causal -causal_look_back 2", {}),
    ],
)
def test_attention(flags, counts):
    flats = buffers(f"{ATTENTION} -t f32 {flags}", fill=SIGNED_FLOATS)
    for expected, actual in zip(*attention(flags, flats, **counts), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)  # Six digits are printed.
    assert len(mixr.compile(pipe(f"mixr-gen {ATTENTION} -t f32 {flags}"), "sm_90a").kernels) == 1


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "flags, epsilon",
    [
        ("-t f16 -with-attn-bias -causal -return_lse", 2**-10),
        ("-t bf16 -with-attn-scale -current_seq_len 5,0 -RMS_threshold 0.004", 2**-7),
        ("-t i8 -rand_type_int_for_inputs 0,1,3 -rand_min_int -2 -rand_max_int 3", 2**-10),
    ],
)
def test_attention_types(flags, epsilon, device):
    flats = buffers(f"{ATTENTION} {flags}", device, SIGNED_FLOATS)
    for expected, actual in zip(*attention(flags, flats), strict=True):
        np.testing.assert_allclose(actual, expected, atol=epsilon, rtol=epsilon)
    assert len(device.compile(pipe(f"mixr-gen {ATTENTION} {flags}")).kernels) == 1


@pytest.mark.quick(1)
@pytest.mark.parametrize("pages", ["-page-size 16 -num-pages 12", "-page-size 20"])
def test_paged_attention(pages):
    flags = f"--paged-attention {pages} -num_heads_q 4 -num_heads_kv 2 -current_seq_len 11,6"
    flats = buffers(f"{ATTENTION} -t f32 {flags}", fill=SIGNED_FLOATS)
    (expected,), (actual,) = attention(flags, flats, heads=4, shared=2)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_rand_side_draws_one_buffer():
    w, dy, _ = buffers(f"--operation conv_bwd_data {FLAT.flags} -rand_side output")
    assert set(w) == {1} and set(dy) == {-2, -1, 0, 1, 2}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", "give an input file"),
        ("--operation pool", "invalid choice: 'pool'"),
        ("--operation gemm -m 4 -n 4", "needs -k"),
        ("--operation gemm -p -m 0", "0 is not positive"),
        ("--operation gemm -p -t f17", "unknown element type 'f17'"),
        ("--operation gemm -p -t i8_fp8", "cannot mix integers and floats"),
        ("--operation gemm -p -store-method atomic_max", "invalid choice"),
        ("--operation gemm -p -scaledGemm", "769 is not a multiple of -quantBlockSize 32"),
        ("--operation attention -p -transBias", "needs -with-attn-bias"),
        ("--operation attention -p -causal_look_back 3", "needs -causal"),
        ("--operation attention -p -sliding_window_size -2", "not a number of keys"),
        ("--operation attention -p -paged-attention", "needs -page-size"),
        ("--operation attention -p -paged-attention -page-size 64 -num-pages 2", "which need 512"),
        ("-p -g 3", "do not both divide into 3 groups"),
        ("-p -fil_h 40", "does not fit"),
        ("-p -in_d 4", "needs -fil_d"),
        ("-p -in_layout nchh", "must name each of the axes"),
        ("-p -padding_h -1", "0 or more for padding"),
        ("-p -padding_h 1 -padding_h_l 2", "disagrees"),
        ("--operation attention -p -t fp8", "attention takes -t"),
        ("--operation attention -p -num_heads_q 3 -num_heads_kv 2", "not a multiple"),
        ("--operation attention -p -current_seq_len 1,2", "needs 1 key positions"),
    ],
)
def test_an_impossible_problem_is_refused(flags, message):
    assert message in refusal(f"mixr-gen {flags}")


@pytest.mark.parametrize(
    "line, unused",
    [
        ("--operation gemm -p -transQ -causal -in_h 5", "-transQ, -causal, -in_h have"),
        ("--operation attention -p -transA", "-transA has"),
        ("--operation attention -p -t f16_bf16", "the second type of -t f16_bf16 has"),
        ("--operation conv_bwd_data -p -in_dtype f16", "-in_dtype has"),
        ("-p -transO=True -padding_d 1", "-transO, -padding_d have"),
        ("-p -pr -rand 1", "-pr, -rand have"),
        ("-p -ph -RMS_threshold 1 -rand_type float", "-RMS_threshold, -rand_type have"),
        ("-p -ph -rand 1 -rand_min -3", "-rand_min has"),
        ("-p -pv --emit-tuning-key", "-pv has"),
        ("-p -num_cu 8 -device 1", "-num_cu, -device have"),
        ("- -t f16 -m 4", "-t, -m have"),
        ("--operation gemm -p -m 1 -n 1 -k 1 -transQ=false -store-method set -ph -pv -prc", None),
    ],
)
def test_a_flag_with_no_effect_is_named(line, unused):
    outcome = run(f"mixr-gen {line}", pipe("mixr-gen -p"))
    assert outcome.status == 0 and outcome.out
    assert outcome.err == (f"mixr: note: {unused} no effect here\n" if unused else "")


@pytest.mark.quick(1)
@pytest.mark.parametrize("operation", gen.problems.OPERATIONS)
def test_each_flag_changes_the_module_or_is_named_or_is_refused(operation):
    flags, line = gen._build_flags(), f"mixr-gen --operation {operation} -p -rand 1 -pv"
    usual, actions = pipe(line), {x.dest: x for x in flags._actions if x.option_strings}
    for dest, action in actions.items():
        if dest in (
            "help",
            "version",
            "output",
            "operation",
            "populate",
            "verify",
            "verifier",
            "harness",
        ):
            continue  # These print no module, or are in the line already.
        name = action.option_strings[0][2:]
        others = [x for x in action.choices or () if x not in (action.default, "legacy")]
        value = "f16" if "type" in dest else "2"
        value = "true" if name in flags.switches else others[0] if others else value
        outcome = run(f"{line} -{name}={value}")
        assert outcome.out != usual or f"-{name} has no effect" in outcome.err, name


def test_the_driver_names_a_pass_that_it_cannot_print_after():
    outcome = run("mixr-driver -mlir-print-ir-after=fuse,rock-affix-params", pipe("mixr-gen -p"))
    assert outcome.err.count("\n") == 1 and "rock-affix-params has no effect" in outcome.err


def test_random_scales_are_never_nan():
    line = "mixr-gen -op gemm -scaledGemm -t f4E2M1FN -m 8 -n 8 -k 64 -ph -pi -rand 1 | mixr-runner"
    assert all(np.isfinite(buffer).all() for buffer in printed(pipe(line)))
