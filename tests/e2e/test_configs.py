"""rocMLIR's config files, of tuning keys and of lines for MIOpenDriver, and the tables of `--csv`."""

import csv
import io
import json

import numpy as np
import pytest
from commands import pipe, refusal, run

import mixr
from mixr.frontend import mlir
from mixr.tools.rocmlir import configs

GEMM = "-t f32 -out_datatype f32 -transA false -transB true -g 2 -m 24 -n 16 -k 8"
SIZES = "-n 2 -c 4 -H 6 -W 7 -k 8 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 2 -g 2"
PLAIN = f"-f GNC01 -I NGC01 -O NGC01 {SIZES}"


def generate(line, sweeps=False):
    found = configs.read_configs(line, "file", sweeps)
    assert not any(config.error for config in found)
    return [mlir.text_of(configs.generate(config.flags, "gfx942")) for config in found]


def keys(line):
    return [pipe("mixr-gen --emit-tuning-key -", x).split("\t")[2].strip() for x in generate(line)]


def table(line, text=""):
    outcome = run(f"mixr {line} --target cpu --csv -", text)
    return list(csv.DictReader(io.StringIO(outcome.out))), outcome


@pytest.mark.parametrize(
    "key",
    [
        GEMM,
        "-t bf8_fp8 -out_datatype f32 -transA true -transB false -g 1 -m 3 -n 5 -k 7",
        "-t f4E2M1FN -out_datatype f32 -transA false -transB true -scaledGemm -scale_a_dtype f32"
        " -scale_b_dtype f8E8M0FNU -transScaleA false -transScaleB true -g 2 -m 4 -n 6 -k 64",
        "-t f16 -transA false -transB true -transC true -transO false -g 2 -m 8 -n 9 -k 4 -gemmO 5",
        "-t i8 -transQ false -transK true -transV false -transO true -causal true -return_lse true"
        " -split_kv 2 -sliding_window_size 3 -num_heads_q 4 -num_heads_kv 2 -g 3 -seq_len_q 5"
        " -seq_len_k 7 -head_dim_qk 8 -head_dim_v 4 -with-attn-scale false -with-attn-bias true"
        " -transBias true",
        f"convfp8_bf8 -F 1 -f GN01C -I N01GC -O NC01G {SIZES}",
        f"convbfp16 -F 4 -f GNC201 -I NGC201 -O NGC201 {SIZES}"
        " --in_d 5 --fil_d 2 --pad_d 1 --conv_stride_d 3 --dilation_d 1",
    ],
    ids=["gemm", "fp8", "scaled", "gemm_gemm", "attention", "conv", "conv3d"],
)
def test_a_key_gives_the_problem_that_has_that_key(key):
    assert keys(key) == [key]


@pytest.mark.parametrize(
    "line, expected",
    [
        (f"gfx942:xnack-\t304\t8\t{GEMM}\tv3:16,16,4\t12.5", [GEMM]),
        ("-m=24 -n 16 -k 8 -g 2 --transB True  # a comment\r", [GEMM]),
        (f"{SIZES} -m conv -t 1", [f"conv -F 1 {PLAIN}"]),
        (
            f"MIOpen(HIP): Info [x] -n 1\nMIOpen(HIP): Command ./bin/MIOpenDriver convfp16 {SIZES} -F 6",
            [f"convfp16 -F 2 {PLAIN}", f"convfp16 -F 4 {PLAIN}"],
        ),
        (
            f"convint8 {SIZES} --in_layout NHWC --fil_layout NHWC --out_layout NHWC --forw 1",
            [f"convint8 -F 1 -f GN01C -I N01GC -O N01GC {SIZES}"],
        ),
        (f"# old Mac\r// another\r\x1b[32m{GEMM}\x1b[0m\r", [GEMM]),
        (GEMM.replace(" -g", " \\\n  -g").replace(" 2", "\t2").replace(" 1", "\xa01"), [GEMM]),
        (f"arch\ttestVector\n[10:00:01] # x\n2026-01-01T10:00:02Z gfx908   120   {GEMM}", [GEMM]),
        (f"Benchmarking 3 configs\nProblem: gfx942\t304\t{GEMM}\nFastest: v2:1", [GEMM]),
        (f"$ rocmlir-gen --arch gfx942 {GEMM} -pv -rand 1 | rocmlir-driver -c", [GEMM]),
    ],
    ids=["database", "spellings", "bare", "log", "long", "cr", "wrapped", "times", "trace", "pipe"],
)
def test_the_forms_of_a_line(line, expected):
    assert configs.is_config_file(line) and keys(line) == expected


def test_a_transposed_convolution_spreads_each_pixel():
    (text,) = generate("conv -m trans -F 1 -n 1 -c 1 -H 2 -W 1 -k 2 -y 2 -x 1 -u 3 -Y 1")
    w, x = (
        np.float32([1, 2, 3, 4]).reshape(1, 1, 2, 2, 1),
        np.float32([1, 10]).reshape(1, 1, 1, 2, 1),
    )
    (y,) = mixr.compile(text, "cpu")(w, x)
    assert y.reshape(2, 6).tolist() == [[1, 2, 0, 10, 20, 0], [3, 4, 0, 30, 40, 0]]


@pytest.mark.parametrize(
    "line, count",
    [(GEMM, 1), ("-transA true -m 2 -n 3 -k 4", 4 * 2), (SIZES, 4 * 3 * 2), (f"conv {PLAIN}", 3)],
)
def test_a_sweep_tries_what_a_line_leaves_open(line, count):
    (single,) = configs.read_configs(line, "file", sweeps=False)
    swept = configs.read_configs(line, "file", sweeps=True)
    assert len(swept) == count and single.is_open == (count > 1)
    for config in swept:  # Its text states it in full.
        (again,) = configs.read_configs(config.text, "file", sweeps=True)
        assert set(again.flags) == set(config.flags)


BAD_LINES = {
    "-t f17 -m 1 -n 1 -k 1": "unknown element type 'f17'",
    "-m 1 -n 1": "needs -k",
    "-m 4 -n 4 -k 4 -transA maybe": "'maybe' is not true or false",
    "-m 4 -n 4 -k 4 -load plugin.py": "unknown flag '-load'",
    "-m 4 -n 4 -k 4 -help true": "unknown flag '-help'",
    "-m 300000 -n 3000000 -k 4": "of memory",
    "some words": "but found 'some'",
    "MIOpenDriver bnorm -n 1 -c 4 -H 6 -W 6": "'bnorm' is none of the convolutions",
    f"conv {SIZES} -b 1": "--bias must be 0",
    "conv -n 1 -c 4 -H 6": "needs -k",
    "-m 4 -n 4 -k 4 -m 8 -n 4 -k 4": "-m is given twice",
    "migraphx.dot too": "but found 'migraphx.dot'",
}


def test_perf_times_each_distinct_problem_and_a_bad_line_costs_only_itself(tmp_path):
    (path := tmp_path / "configs").write_text(
        "\n".join(["# a module", GEMM, *BAD_LINES, "", GEMM, SIZES])
    )
    (first, *bad, last), outcome = table(f"perf {path} --repeats 1")
    assert outcome.status == 1 and "--sweep" in outcome.err
    for number, (row, message) in enumerate(zip(bad, BAD_LINES.values(), strict=True), 3):
        assert row["error"].startswith(f"{path}:{number}: ") and message in row["error"]
        assert row["error"] in outcome.err and not row["tflops"]
    assert (first["line"], first["problem"], last["line"]) == ("2", GEMM, "17")
    operations = float(first["tflops"]) * float(first["microseconds"]) * 1e6
    assert operations == pytest.approx(2 * 2 * 24 * 16 * 8, rel=1e-4) and not last["error"]


def test_reports_show_each_bad_line_as_text_and_give_no_verdict_for_a_time(tmp_path):
    page, rows, text = tmp_path / "p.html", tmp_path / "t.csv", f"{GEMM}\n=f(<b>\a)"
    outcome = run(f"mixr perf - --target cpu --repeats 1 --json --html {page} --csv {rows}", text)
    assert [entry["timed"] for entry in json.loads(outcome.out)["files"]] == [True, False]
    assert outcome.status == 1 and "verdict" not in outcome.out and "passed" not in outcome.out
    assert [x["problem"] for x in csv.DictReader(rows.open())] == [GEMM, "'=f(<b>\\x07)"]
    for words in "1 of 2 timed", f":1 ({GEMM})", ":2: error: ", "=f(&lt;b&gt;":
        assert words in page.read_text()
    assert "a file of its own" in refusal(f"mixr perf - --html {page} --csv {page}", text)


@pytest.mark.slow
def test_perf_uses_the_winner_that_tune_found_for_a_key(tmp_path):
    flags = f"- --tuning {tmp_path / 'tuning.json'}"
    (tuned,), _ = table(f"tune {flags} --candidates 2 --jobs 1", GEMM)
    (timed,), _ = table(f"perf {flags} --repeats 1", GEMM)
    assert float(tuned["untuned_microseconds"]) > 0 and tuned["perf_config"] == timed["perf_config"]


@pytest.mark.slow
def test_verify_checks_each_line_in_a_job():
    rows, outcome = table("verify - --jobs 1", f"{GEMM}\n-m 0 -n 1 -k 1\nconvfp16 -F 2 {PLAIN}")
    assert [row["verdict"] for row in rows] == ["PASS", "", "PASS"] and outcome.status == 1
    assert ":2: error" in rows[1]["error"] and float(rows[0]["largest"]) < 1e-4


def test_a_problem_runs_on_the_lengths_that_its_line_states(tmp_path):
    (path := tmp_path / "c").write_text(f"{GEMM}\n-seq_len 8 -head_dim 4 -g 2 -current_seq_len 5,2")
    pipe(f"mixr run {path}:2 --target cpu --save-inputs {tmp_path / 'in.npz'}")
    assert [*np.load(tmp_path / "in.npz").values()][-1].tolist() == [5, 2]
    assert "has 2 problems" in run(f"mixr explain {path}").err
    assert "no problem here" in refusal(f"mixr explain {path}:9")
    assert "is an input" in refusal(f"mixr perf {path} --csv {path}")


def test_a_module_is_no_config_file_but_has_a_table():
    text = f"// RUN: mixr-gen {GEMM}\n{generate(GEMM)[0]}"
    (row,), _ = table("verify -", text)
    assert (row["function"], row["problem"], row["verdict"]) == ("rock_gemm", "", "PASS")
