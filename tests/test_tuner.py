"""The tuner and its command. The kernels run, but the times are given, so that the winner is known."""

import json
import re

import pytest
import torch
from support.kernel_cases import (
    DEVICE_INFO,
    H100_INFO,
    HALF,
    SWIGLU,
    TOLERANCE,
    MoECase,
    naive_linear,
    random_projection,
    recorded_launches,
    relative_error,
)
from support.tiny import DEVICE, saved, tiny

from trainer_ext.cli.main import main
from trainer_ext.kernels.gemm.config import DENSE, DENSE_GRAD, DOWN, DOWN_GRAD, UP, UP_GRAD, GemmConfig, LayerShape
from trainer_ext.kernels.gemm.heuristic import supported_kernels
from trainer_ext.kernels.gemm.selector import GemmSelector
from trainer_ext.kernels.gemm.tables import file_name, find_table, read_table, table_entry, write_table
from trainer_ext.kernels.operands import Activation, DeviceInfo
from trainer_ext.tuning.layer import Layer

pytest.importorskip("triton")
from trainer_ext.kernels.gemm.dispatch import GemmDispatcher
from trainer_ext.kernels.linear import linear
from trainer_ext.kernels.moe.fused_moe import fused_moe
from trainer_ext.tuning import candidates, precompile, timer, tuner
from trainer_ext.tuning.benchmark import GemmBenchmark

HEURISTIC = GemmConfig(16, 64, 32, 4, 2)
FAST = GemmConfig(16, 32, 32, 4, 2)
WRONG = GemmConfig(16, 32, 64, 4, 2)
LAYER = Layer(LayerShape(4, 32, format="fp32"), 32, 2, SWIGLU, torch.float32, bias=True, column_major=True)
LINEAR = Layer(LayerShape(0, 256, 512))
GPU = DeviceInfo("Some GPU", 2**16)
META = torch.device("meta")
# The last launch of a projection.
LAST_KERNEL = {"grouped": "_grouped_gemm_kernel", "split_k": "_split_k_reduce_kernel", "hopper": "_hopper_gemm_kernel"}
FOREIGN_TABLE = '{"1": {"BLOCK_SIZE_M": 16}}'


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    monkeypatch.setattr(precompile, "free_memory", lambda _: 0)


def give_times(monkeypatch, time_of):
    monkeypatch.setattr(GemmBenchmark, "times_us", lambda _, configs, __: {each: time_of(each) for each in configs})


@pytest.fixture
def one_candidate_for_each_kernel(monkeypatch):
    """Tune a dense layer's forward at 64 tokens."""
    monkeypatch.setattr(tuner, "roles_to_tune", lambda *_: {DENSE: (64,)})
    monkeypatch.setattr(candidates, "_quick_candidates", lambda *_: [])
    monkeypatch.setattr(candidates, "SPLIT_K_TILES", [])
    monkeypatch.setattr(candidates, "_hopper_candidates", lambda _: [])


@pytest.fixture
def three_candidates(monkeypatch):
    """Tune HEURISTIC, FAST and WRONG, of which the last gives results that are 10% off."""
    run = GemmBenchmark.run
    monkeypatch.setattr(tuner, "candidate_configs", lambda *_: [HEURISTIC, WRONG, FAST])
    monkeypatch.setattr(GemmBenchmark, "run", lambda self, config: run(self, config) * (1.1 if config == WRONG else 1))


@pytest.mark.usefixtures("three_candidates")
def test_it_keeps_the_fastest_correct_candidate_and_resumes(tmp_path, caplog, monkeypatch):
    timed = []

    def time_of(config):
        timed.append(config)
        if len(timed) == 10:  # Within the second GEMM, after its first size.
            raise KeyboardInterrupt
        return {HEURISTIC: 10.0, FAST: 5.0, WRONG: 1.0}[config]

    give_times(monkeypatch, time_of)
    monkeypatch.setattr(tuner, "roles_to_tune", lambda *_: {UP: (1, 8), DOWN: (1, 8), UP_GRAD: (8,), DOWN_GRAD: (8,)})
    (tmp_path / file_name(LAYER.shape, GPU.name)).write_text(FOREIGN_TABLE)
    with pytest.raises(KeyboardInterrupt):
        tuner.tune([tuner.Table.open(LAYER, GPU, tmp_path)], DEVICE)
    assert list(find_table(LAYER.shape, GPU.name, tmp_path).measured) == ["up"]

    table = tuner.Table.open(LAYER, GPU, tmp_path)
    tuner.tune([table], DEVICE)
    assert len(timed) == 10 + 4 * 3  # Four sizes were left, with three candidates each.
    assert table.gain() == pytest.approx(2)
    assert f"{WRONG} gives a wrong result" in caplog.text
    assert GemmSelector.load(LAYER.shape, GPU, 4, tmp_path).select(LAYER.problem(DOWN_GRAD, 50, 16)) == FAST
    assert [path.read_text() for path in tmp_path.iterdir() if path != table.path] == [FOREIGN_TABLE]


@pytest.mark.usefixtures("three_candidates")
@pytest.mark.parametrize(("fast_us", "winner"), [(99.0, HEURISTIC), (97.0, FAST)])
def test_the_heuristic_stays_unless_another_config_is_clearly_faster(fast_us, winner, tmp_path, monkeypatch):
    layer = Layer(LayerShape(0, 32, 32, "fp32"), dtype=torch.float32)
    give_times(monkeypatch, lambda config: fast_us if config == FAST else 100.0)
    monkeypatch.setattr(tuner, "roles_to_tune", lambda *_: {DENSE: (1,)})
    tuner.tune([tuner.Table.open(layer, GPU, tmp_path)], DEVICE)
    assert find_table(layer.shape, GPU.name, tmp_path).measured == {"dense": {1.0: {"grouped": winner}}}


def launch_linear(layer, device_info, folder, device=DEVICE):
    """Run the layer as a model would after tuning. Return the last kernel's name, and the result beside PyTorch's."""
    gemm = GemmDispatcher(GemmSelector.load(layer.shape, device_info, 2, folder), device_info)
    projection = random_projection(1, layer.shape.n, layer.shape.k, 16, layer.dtype, device=device)
    x = torch.randn(64, layer.shape.k, device=device).to(layer.dtype)
    with torch.no_grad(), recorded_launches(run=device != META) as launches:
        y = linear(x, projection, gemm)
    return launches[-1], (y, naive_linear(x, projection))


def check_that_the_first_entry_launches(table):
    """Check the tuner's winner, and then each other kernel's entry in its place."""
    entries = read_table(table.path)["steps"]["dense"]
    kernels = supported_kernels(table.layer.problem(DENSE, 64, 16), table.device_info)
    assert sorted(entry["tile"]["kernel"] for entry in entries) == sorted(kernels) and len(kernels) > 1
    assert entries[0]["us"] <= 1.03 * min(entry["us"] for entry in entries) + 0.1
    for _ in kernels:
        last_kernel, results = launch_linear(table.layer, table.device_info, table.path.parent)
        assert last_kernel == LAST_KERNEL[entries[0]["tile"]["kernel"]]
        assert relative_error(*results) < TOLERANCE[table.layer.dtype]
        entries = [*entries[1:], entries[0]]
        write_table(table.path, table.conditions, {"dense": entries})


@pytest.mark.gpu
@pytest.mark.usefixtures("one_candidate_for_each_kernel")
def test_the_fastest_kernel_on_this_gpu_is_what_then_launches(tmp_path):
    table = tuner.Table.open(LINEAR, DEVICE_INFO, tmp_path)
    tuner.tune([table], DEVICE, quick=True)
    print(table.path.read_text())
    check_that_the_first_entry_launches(table)


@pytest.mark.usefixtures("one_candidate_for_each_kernel")
def test_the_portable_kernels_are_both_checked_and_the_faster_launches(tmp_path, monkeypatch):
    give_times(monkeypatch, lambda config: {"grouped": 5.0, "split_k": 10.0}[config.kernel])
    table = tuner.Table.open(Layer(LayerShape(0, 64, 512), dtype=HALF), GPU, tmp_path)
    tuner.tune([table], DEVICE, quick=True)
    assert table.gain() == pytest.approx(2)
    check_that_the_first_entry_launches(table)


@pytest.mark.parametrize(
    ("times", "wrong", "order"),
    [
        ({"hopper": 5.0, "grouped": 7.0}, None, ["hopper", "grouped", "split_k"]),
        ({"hopper": 9.9, "grouped": 12.0}, None, ["split_k", "hopper", "grouped"]),
        ({"hopper": 5.0, "grouped": 7.0}, "hopper", ["grouped", "split_k"]),
    ],
    ids=["faster", "within-noise", "wrong"],
)
def test_on_hopper_all_three_kernels_replace_a_table_of_one(times, wrong, order, tmp_path, monkeypatch):
    """No kernel runs. The heuristic has split-K here, which takes 10 us."""
    monkeypatch.setattr(tuner, "roles_to_tune", lambda *_: {DENSE: (64,)})
    give_times(monkeypatch, lambda config: times.get(config.kernel, 10.0))
    monkeypatch.setattr(GemmBenchmark, "is_correct", lambda _, config: config.kernel != wrong)
    table = tuner.Table.open(LINEAR, H100_INFO, tmp_path)
    fixed_order = table_entry(64.0, FAST, 1, 1) | {"reduction_order": "batch_invariant"}
    write_table(table.path, table.conditions, {"dense": [table_entry(64.0, FAST, 1, 1), fixed_order]})

    table = tuner.Table.open(LINEAR, H100_INFO, tmp_path)
    assert FAST in table.missing()[DENSE][0].candidates
    with recorded_launches(run=False):
        tuner.tune([table], META)
    *entries, kept = read_table(table.path)["steps"]["dense"]
    assert [entry["tile"]["kernel"] for entry in entries] == order and kept == fixed_order
    assert launch_linear(LINEAR, H100_INFO, tmp_path, META)[0] == LAST_KERNEL[order[0]]
    assert bool(tuner.Table.open(LINEAR, H100_INFO, tmp_path).missing()) == bool(wrong)


@pytest.mark.usefixtures("one_candidate_for_each_kernel")
def test_a_wrong_result_from_what_runs_by_default_stops_it(tmp_path, monkeypatch):
    give_times(monkeypatch, lambda _: 1.0)
    monkeypatch.setattr(GemmBenchmark, "is_correct", lambda _, config: config.kernel != "split_k")
    with recorded_launches(run=False), pytest.raises(RuntimeError, match=r"split_k.* fails in the GEMM dense"):
        tuner.tune([tuner.Table.open(LINEAR, H100_INFO, tmp_path)], META, quick=True)


@pytest.mark.parametrize(
    ("format", "activation", "bias"),
    [
        ("bf16", SWIGLU, False),
        ("fp8", SWIGLU, False),
        ("fp8", Activation("relu2", "ungated"), False),
        ("mxfp4", Activation(layout="interleaved"), True),
    ],
)
def test_a_layer_describes_the_problems_that_its_ops_select_for(format, activation, bias):
    stored = format.replace("bf16", "plain")
    case = MoECase.random(5, 4, 2, 256, 128, (16, 16), torch.bfloat16, stored, activation, bias, META)
    experts = Layer(LayerShape(4, 128, format=format), 256, 2, activation, bias=bias)
    dense = Layer(LayerShape(0, 128, 256, format), bias=bias)
    projection = random_projection(1, 128, 256, 16, torch.bfloat16, stored, bias=bias, device=META)
    selector = GemmSelector(experts.shape, H100_INFO)
    problems = []
    selector.select = lambda problem: problems.append(problem) or selector.choose(problem).config
    gemm = GemmDispatcher(selector, H100_INFO)
    with recorded_launches(run=False):
        for y in (fused_moe(*case.operands, gemm), linear(case.x, projection, gemm)):
            y.backward(torch.empty_like(y))
    expected = {experts.problem(role, 5, 16) for role in (UP, DOWN, DOWN_GRAD, UP_GRAD)}
    assert set(problems) == expected | {dense.problem(role, 5, 16) for role in (DENSE, DENSE_GRAD)}


def test_the_timer_drops_slow_functions_and_keeps_each_ones_least_time(monkeypatch):
    rounds = {
        "hopeless": [1000.0],
        "slow": [130.0, 120.0],
        "slow to upload": [250.0, 104.0, 103.0, 105.0],
        "disturbed": [110.0, 100.0, 900.0, 101.0],
    }
    monkeypatch.setattr(timer.Timer, "_captured", lambda _, functions: functions)
    monkeypatch.setattr(timer.Timer, "_run_once", lambda _, functions: {key: rounds[key].pop(0) for key in functions})
    times = timer.Timer(DEVICE).times_us(dict.fromkeys(rounds))
    assert times == {"hopeless": 1000, "slow": 120, "slow to upload": 103, "disturbed": 100}
    assert not any(rounds.values())


@pytest.mark.gpu
def test_the_workers_compile_all_that_is_then_launched(tmp_path, monkeypatch):
    import triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(precompile, "_max_workers", lambda _: 2)
    monkeypatch.setattr(tuner, "roles_to_tune", lambda *_: {UP: (1, 32)})
    monkeypatch.setattr(tuner, "candidate_configs", lambda *arguments: candidates.candidate_configs(*arguments)[:2])
    found = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, cache_hit, **_: found.append(cache_hit))
    layer = Layer(LayerShape(6, 128, format="fp8"), 256, 3, Activation("relu2", "ungated"))
    tuner.tune([tuner.Table.open(layer, DEVICE_INFO, tmp_path)], DEVICE)
    assert found and all(found)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="needs a machine with no GPU")
def test_there_is_nothing_to_tune_on_a_cpu(tmp_path, capsys):
    assert main(["tune", "--model", saved(tmp_path)]) == 2
    assert "nothing to tune on CPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_writes_a_table_that_the_next_run_finds(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tuner, "roles_to_tune", lambda shape, _: {UP: (8,)} if shape.num_experts else {DENSE: (8,)})
    monkeypatch.setattr(candidates, "_quick_candidates", lambda *_: [])
    monkeypatch.setattr(candidates, "SPLIT_K_TILES", [])
    monkeypatch.setattr(candidates, "_hopper_candidates", lambda _: [])
    tiny(dtype=torch.bfloat16).config.save_pretrained(tmp_path / "model")
    assert main(["tune", "--quick", "--model", str(tmp_path / "model")]) == 0
    assert re.search(r"E=4,N=48,.*: \d\.\d\dx the heuristic", capsys.readouterr().out)
    assert main(["doctor", "--json", "--model", str(tmp_path / "model")]) == 0
    assert json.loads(capsys.readouterr().out)["tables"]["experts"]["match"] == "exact"
