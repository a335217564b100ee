"""The cost models' data files, and the scripts that time schedules and fit the models again."""

import itertools
import json
import re
import shutil
from dataclasses import asdict, replace
from functools import cache

import fit_costs
import least_squares
import numpy as np
import pytest
import schedule_problems
import schedule_worker
import time_schedules
from least_squares import Dual, Sample
from timings_file import TimingsWriter, read_timings

import mixr
from mixr import targets
from mixr.schedules.common.space import CycleEstimate
from mixr.schedules.gpu.hopper.attention_cost import HopperAttentionCosts
from mixr.schedules.gpu.hopper.gemm_cost import HopperGemmCosts
from mixr.schedules.gpu.multistage.costs import (
    MultistageAttentionCosts,
    MultistageGemmCosts,
    PinnedGemmCosts,
)
from mixr.targets import costs
from mixr.tuning.tunable_kernels import KernelSequence

GEMM = "gemm m=300 n=520 k=2048 epilogue=bias"
CONVOLUTION = "convolution batch=32 c=32 k=64 size=28 taps=3"
DEPTHWISE = "depthwise batch=8 c=48 size=28 taps=5 weights"
ATTENTION = "attention batch=1 heads=4 seq_q=200 seq_kv=900 head_dim=80"


@cache
def ranked(problem, target):
    sequence = KernelSequence(schedule_problems.make_graph(problem), targets.get_target(target))
    return schedule_problems.list_ranked_candidates(schedule_problems.find_main_kernel(sequence))


def seeded(count, *kinds):
    names = (name for name in schedule_problems.list_problems(0) if name.split()[0] in kinds)
    return list(itertools.islice(names, count))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Give the package a copy of its data files."""
    monkeypatch.setattr(costs, "FOLDER", shutil.copytree(costs.FOLDER, tmp_path / "costs"))
    monkeypatch.setenv("MIXR_CACHE", "")
    costs.load_costs.cache_clear()
    yield costs.FOLDER
    costs.load_costs.cache_clear()


# ---- The data files


def test_every_chip_has_its_models():
    for gpu in targets.GPUS.values():
        hopper = HopperGemmCosts, HopperAttentionCosts
        for model in (
            hopper if gpu.wgmma_inputs else (MultistageGemmCosts, MultistageAttentionCosts)
        ):
            values = asdict(costs.load_costs(model, gpu.name))
            assert all(value <= 1 for name, value in values.items() if name.endswith("_share"))


def test_the_data_decides_the_schedule(folder):
    def chosen():
        text = schedule_problems.make_gemm(64, 64, 8192)
        return mixr.compile(text, "sm_90a", simulate=True)._plan.launches[0].config

    assert ",split_k=1," not in chosen()
    stored = costs.load_costs(HopperGemmCosts, "sm_90a")
    costs.save_costs(replace(stored, split_k_setup=1e9), "sm_90a", "a test")
    assert ",split_k=1," in chosen()
    assert costs.load_costs(HopperAttentionCosts, "sm_90a").softmax_per_key > 0


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ('"version": 1', '"version": 2', "has version 2"),
        ('"models"', "models", "no file of cost models"),
        ('"warp_setup"', '"setup"', "needs a positive number for 'warp_setup'"),
        ('"warp_setup": ', '"warp_setup": -', "needs a positive number"),
        ('"warp_setup"', '"x": 1, "warp_setup"', "has no coefficient 'x'"),
        ('"multistage_gemm"', '"other"', "no coefficients of the cost model multistage_gemm"),
    ],
)
def test_a_damaged_data_file(old, new, complaint, folder):
    path = folder / "generic.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(mixr.Error, match=complaint):
        costs.load_costs(MultistageGemmCosts, "gfx942")


# ---- Fitting


@pytest.mark.quick(2)
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("problem", [GEMM, f"{GEMM} dtype=f32", CONVOLUTION, ATTENTION, DEPTHWISE])
def test_estimates_rank_the_candidates_and_have_exact_gradients(problem, target):
    stored = ranked(problem, target)[0].estimate.costs
    estimates = [x.estimate for x in ranked(problem, target) if x.estimate.costs == stored]
    keys = [(estimate.tier, estimate.compute(stored)) for estimate in estimates]
    assert keys == sorted(keys)

    # A small move in a random direction breaks the ties of `max`.
    values, rng = np.array(list(asdict(stored).values())), np.random.default_rng(0)
    values *= rng.uniform(0.99, 1, len(values))
    direction, model = values * rng.normal(size=len(values)), type(stored)
    for estimate in estimates[:: len(estimates) // 20 + 1]:
        dual = estimate.compute(model(*map(Dual, values, direction)))
        before, after = (estimate.compute(model(*values + x * direction)) for x in (-1e-7, 1e-7))
        assert dual.value == pytest.approx(before, rel=1e-5)
        assert dual.gradient == pytest.approx((after - before) / 2e-7, abs=1e-5 * before)


def make_samples(problem, target, truth, rng, noise):
    for candidate in schedule_worker.sample_candidates(ranked(problem, target), 16, problem):
        cycles = Sample(candidate.estimate, 0).compute({truth.NAME: truth}) + 2000
        yield candidate, Sample(candidate.estimate, cycles * rng.lognormal(0, noise))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, kinds, changed",
    [
        (
            HopperGemmCosts,
            ["gemm", "convolution"],
            {"product_per_column": 3.5, "multicast_setup": 4000, "split_k_per_peer": 150},
        ),
        (HopperAttentionCosts, ["attention"], {"softmax_per_key": 8, "tile_overhead": 2000}),
    ],
)
def test_known_coefficients_are_recovered(model, kinds, changed):
    stored, rng = costs.load_costs(model, "sm_90a"), np.random.default_rng(0)
    truth = replace(stored, **changed)
    problems = {
        name: [sample for _, sample in make_samples(name, "sm_90a", truth, rng, noise=0.005)]
        for name in seeded(24, *kinds)
    }

    found = least_squares.fit_costs([stored], list(problems.values()), prior=0.01).models[
        model.NAME
    ]
    held_out = [samples for name, samples in problems.items() if fit_costs.is_held_out(name)]
    fits = fit_costs.validate([stored], problems, prior=0.1)
    scores = {label: fit_costs.score_fit(fit, held_out) for label, fit in fits.items()}

    assert {name: getattr(found, name) for name in changed} == pytest.approx(changed, rel=0.15)
    assert scores["new"].median_error < 0.015 < scores["stored"].median_error
    assert scores["new"].mean_regret < 0.005  # That is the noise of the samples.


def test_the_script_writes_a_chips_file_only_when_asked(folder, tmp_path, capsys):
    stored, rng = costs.load_costs(PinnedGemmCosts, "gfx942"), np.random.default_rng(0)
    truth = replace(stored, shared_read_per_line=2, direct_store=1)
    writer = TimingsWriter(tmp_path / "t.tsv", "gfx942", "a model")
    for name in seeded(8, "gemm"):
        for candidate, sample in make_samples(name, "gfx942", truth, rng, noise=0):
            writer.add_time(name, candidate.knobs, sample.cycles / targets.GPUS["gfx942"].megahertz)
    writer.add_time(name, candidate.knobs | {"stages": 99}, 1.0)
    writer.add_failure(name, candidate.knobs, "it hung")

    assert fit_costs.main([str(writer.path)]) == 0 and not (folder / "gfx942.json").exists()
    assert "1 rows that failed, and 1 that no model ranks" in capsys.readouterr().out
    with pytest.raises(mixr.Error, match="too few timings to fit multistage_attention"):
        fit_costs.main([str(writer.path), "--model", "multistage_attention"])
    assert fit_costs.main([str(writer.path), "--write", "--model=pinned_gemm", "--prior=1e-4"]) == 0

    written = costs.load_costs(PinnedGemmCosts, "gfx942")
    assert asdict(written) == pytest.approx(asdict(truth), rel=0.05)
    assert costs.load_costs(PinnedGemmCosts, "gfx90a") == stored
    (entry,) = json.loads((folder / "gfx942.json").read_text())["models"].values()
    assert "8 problems on a model, in t.tsv" in entry["source"]


def test_the_stored_fits_are_those_of_the_timings_that_they_name():
    entries = json.loads((costs.FOLDER / "sm_90a.json").read_text())["models"].values()
    (name,) = {re.findall(r"\S+\.tsv", entry["source"])[0] for entry in entries}
    assert len(read_timings(time_schedules.FOLDER / name).rows) > 100


def test_regret_compares_the_chosen_schedule_with_the_fastest():
    model = costs.load_costs(HopperGemmCosts, "sm_90a")

    def sample(estimate, cycles, tier=0):
        return Sample(CycleEstimate(model, lambda _: estimate, tier), cycles)

    misranked = [sample(100, 144), sample(120, 120), sample(50, 100, tier=1)]
    exact = [sample(100, 100), sample(200, 200)]
    score = fit_costs.score_fit(least_squares.Fit({}, launch_cycles=0), [misranked, exact])
    assert asdict(score) == pytest.approx(dict(median_error=0, mean_regret=0.2, worst_regret=0.44))


# ---- Timing


def test_a_file_survives_a_run_that_was_killed_in_the_middle_of_a_line(tmp_path):
    path = tmp_path / "t.tsv"
    TimingsWriter(path, "sm_80", "A card").add_time("p", {"a": 1, "b": 2}, 12.5)
    path.write_text(path.read_text() + "3,4\t1")
    TimingsWriter(path, "sm_80", "A card").add_failure("q", {}, "two\nlines")
    assert read_timings(path).rows == {"p": [({"a": 1, "b": 2}, 12.5)], "q": [({}, None)]}

    with pytest.raises(mixr.Error, match="is for sm_80 on A card"):
        TimingsWriter(path, "sm_80", "Another")
    path.write_text(path.read_text().replace("12.5", "nan"))
    with pytest.raises(mixr.Error, match=r"t.tsv:3: .*neither a problem nor a row"):
        read_timings(path)


def test_the_seeded_problems_are_a_mix_and_include_the_benchmarks():
    names = list(itertools.islice(schedule_problems.list_problems(0), 400))
    assert set(schedule_problems.BENCHMARKS) < set(names) and len(set(names)) > 0.98 * len(names)
    assert {name.split()[0] for name in names[:4]} == set(schedule_problems.KINDS)
    chosen = schedule_worker.sample_ranks(1000, 16, "seed")
    assert chosen[:8] == list(range(8)) and len(set(chosen)) == 16 and chosen[-1] > 100


@pytest.mark.slow
def test_schedules_are_timed_checked_and_resumed(device, tmp_path, monkeypatch):
    """The workers are real, but the second candidate is rigged to give a wrong result."""
    if device.simulate:
        pytest.skip("the simulator cannot time a kernel")
    gemm = "gemm m=200 n=260 k=300 dtype=f32 epilogue=residual"
    attention = "attention batch=1 heads=2 seq_q=70 seq_kv=150 head_dim=32 mask=causal"
    target, path = targets.get_target(device.target).name, tmp_path / "t.tsv"
    good, bad, _ = (
        x.knobs for x in schedule_worker.sample_candidates(ranked(gemm, target), 3, gemm)
    )
    config = schedule_worker.PerfConfig(target, "contract", bad)
    monkeypatch.setenv("FAULTS", json.dumps({str(config): "is wrong"}))
    monkeypatch.setattr(time_schedules, "WORKER", "faulty_schedule_worker")
    flags = [
        "--target",
        target,
        "--output",
        str(path),
        "--candidates=3",
        "--jobs=1",
        "--timeout=200",
    ]

    assert time_schedules.main([*flags, "--seconds=0.01"]) == 0 and not read_timings(path).rows
    assert time_schedules.main([*flags, gemm]) == 1
    assert time_schedules.main([*flags, gemm, attention]) == 0

    rows = read_timings(path).rows
    assert [(knobs, bool(time)) for knobs, time in rows[gemm][:2]] == [(good, True), (bad, False)]
    assert len(rows[gemm]) == 3 and "result is wrong" in path.read_text()
    assert len(rows[attention]) >= 3 and all(time for _, time in rows[attention])


def test_a_misspelt_problem_is_refused():
    with pytest.raises(mixr.Error, match="there is no problem 'gemm m=1 n=2'"):
        time_schedules.main(["gemm m=1 n=2", "--target", "cpu"])


@pytest.mark.slow
def test_the_end_of_a_run_stops_a_kernel_that_hangs(tmp_path, monkeypatch):
    """Only the deadline can end this in time, and then the schedule does not count as failed."""
    gemm, path = "gemm m=64 n=64 k=64 dtype=f32", tmp_path / "t.tsv"
    config = schedule_worker.PerfConfig("cpu", "contract", ranked(gemm, "cpu")[0].knobs)
    monkeypatch.setenv("FAULTS", json.dumps({str(config): "hangs"}))
    monkeypatch.setattr(time_schedules, "WORKER", "faulty_schedule_worker")
    flags = ["--target=cpu", f"--output={path}", "--candidates=1", "--timeout=5000", "--seconds=15"]
    assert time_schedules.main([*flags, gemm]) == 0 and not read_timings(path).rows
