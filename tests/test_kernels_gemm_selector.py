"""The choice between a table and the heuristic, the fit to shared memory, and the variable that overrides it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.kernel_cases import H100_INFO, SWIGLU

from trainer_ext.errors import InputError
from trainer_ext.kernels.gemm.config import (
    DENSE,
    DOWN,
    DOWN_GRAD,
    ROLES,
    UP,
    GemmConfig,
    LayerShape,
    shared_memory_bytes,
)
from trainer_ext.kernels.gemm.hopper.support import hopper_config
from trainer_ext.kernels.gemm.selector import GemmSelector
from trainer_ext.kernels.gemm.tables import H200, NO_TABLE, TableMatch
from trainer_ext.kernels.operands import DeviceInfo
from trainer_ext.platforms.gemm_selection import OVERRIDE, gemm_selector
from trainer_ext.tuning.layer import Layer

SMALL = GemmConfig(16, 32, 32, 4, 2)
LARGE = GemmConfig(128, 256, 128, 8, 4)
SPLIT_K = GemmConfig(16, 64, 128, 4, 4, swap_ab=True, kernel="split_k")
HOPPER = hopper_config(32, 128, 64, 7)
LINEAR = Layer(LayerShape(0, 4096, 2048))
PORTABLE_GPU = DeviceInfo("Some GPU", 2**20)


def experts(format="bf16", hidden=2048, **options):
    return Layer(LayerShape(128, 768, format=format), hidden, 8, SWIGLU, **options)


def selector_with(layer, role, configs_by_rows, device_info=H100_INFO, kind="exact"):
    by_rows = {rows: {config.kernel: config for config in configs} for rows, configs in configs_by_rows.items()}
    return GemmSelector(layer.shape, device_info, TableMatch(kind, Path("table.json"), {role.name: by_rows}))


def heuristic(layer, problem, device_info=H100_INFO):
    return GemmSelector(layer.shape, device_info).choose(problem)


def test_the_nearest_entry_on_a_log_scale_is_taken_or_else_the_heuristic():
    layer = experts()
    selector = selector_with(layer, UP, {1.0: [SMALL], 100.0: [LARGE]}, PORTABLE_GPU)
    configs = [selector.select(layer.problem(UP, 16 * rows, 16)) for rows in (1, 8, 12, 10**4)]
    assert configs == [SMALL, SMALL, LARGE, LARGE]
    down = layer.problem(DOWN, 8, 16)
    assert selector.choose(down) == heuristic(layer, down, PORTABLE_GPU)


@pytest.mark.parametrize("order", [(SMALL, SPLIT_K, HOPPER), (SPLIT_K, HOPPER, SMALL), (HOPPER, SMALL, SPLIT_K)])
def test_the_tables_first_entry_wins_whatever_its_kernel(order):
    selector = selector_with(LINEAR, DENSE, {64.0: order})
    for tokens in (8, 300):  # The heuristic has split-K for one, and the Hopper kernel for the other.
        assert selector.choose(LINEAR.problem(DENSE, tokens, 16)) == (order[0], order[0], True)


@pytest.mark.parametrize(
    ("layer", "tokens", "rank", "device_info", "expected"),
    [
        (replace(LINEAR, column_major=True), 8, 16, H100_INFO, SPLIT_K),
        (replace(LINEAR, dtype=torch.float16), 8, 16, H100_INFO, SPLIT_K),
        (LINEAR, 8, 16, PORTABLE_GPU, SPLIT_K),
        (LINEAR, 513, 16, PORTABLE_GPU, SMALL),
    ],
    ids=["layout", "fp16", "device", "rows"],
)
def test_an_entry_that_cannot_run_gives_way_to_the_next(layer, tokens, rank, device_info, expected):
    selector = selector_with(layer, DENSE, {64.0: [HOPPER, SPLIT_K, SMALL]}, device_info)
    assert selector.select(layer.problem(DENSE, tokens, rank)) == expected


def test_a_hopper_tile_without_masks_is_not_taken_for_another_hidden_size():
    unmasked = hopper_config(128, 256, 128, 6)
    role = ROLES["down_a8"]
    selector = selector_with(experts("fp8"), role, {64.0: [unmasked, SMALL]})
    assert selector.select(experts("fp8").problem(role, 1024, 16)) == unmasked
    ragged = experts("fp8", hidden=2688).problem(role, 1024, 16)
    assert selector.choose(ragged) == heuristic(experts("fp8"), ragged)


@pytest.mark.parametrize(
    ("configs", "kind"), [([SMALL], "exact"), ([HOPPER, SPLIT_K, SMALL], "nearest")], ids=["unmeasured", "other-shape"]
)
def test_a_kernel_is_displaced_only_where_it_was_measured(configs, kind):
    selector = selector_with(LINEAR, DENSE, {64.0: configs}, kind=kind)
    for tokens, kernel in ((8, "split_k"), (300, "hopper")):
        problem = LINEAR.problem(DENSE, tokens, 16)
        assert selector.choose(problem) == heuristic(LINEAR, problem) and selector.select(problem).kernel == kernel
    assert selector.select(replace(LINEAR, dtype=torch.float16).problem(DENSE, 300, 16)) == SMALL


def test_batch_invariance_takes_no_tile_that_reorders_k():
    layer = experts("nvfp4")
    reordering = hopper_config(16, 128, 256, 3)
    selector = selector_with(layer, UP, {4.0: [reordering]})
    assert selector.choose(layer.problem(UP, 64, 16)).config == reordering
    for table in (selector.table, NO_TABLE):
        invariant = GemmSelector(layer.shape, H100_INFO, table, batch_invariant=True)
        assert {invariant.select(layer.problem(UP, tokens, 16)).block_k for tokens in (1, 64, 256, 4096)} == {128}


def test_a_problem_is_decided_once(monkeypatch):
    selector = GemmSelector(LINEAR.shape, H100_INFO)
    config = selector.select(LINEAR.problem(DENSE, 8, 16))
    monkeypatch.setattr(selector, "choose", lambda _: pytest.fail("It was decided again."))
    assert selector.select(LINEAR.problem(DENSE, 8, 16)) is config


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("measured", [{}, {64.0: [LARGE]}], ids=["heuristic", "table"])
def test_configs_are_fitted_to_a_gb10s_shared_memory(format, measured, caplog):
    selector = selector_with(experts(format), UP, measured, DeviceInfo("NVIDIA GB10", 101_376))
    for tokens in (1, 64, 1024, 10**5):
        assert shared_memory_bytes(selector.select(experts(format).problem(UP, tokens, 32)), format, 32, 2) <= 101_376
    assert caplog.text.count("shrink to fit") == len(measured)  # The heuristic's fit as they are.


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4"])
def test_fp32_activations_take_fp32s_small_tiles_whatever_the_weights(format, tmp_path):
    layer = experts(format, dtype=torch.float32)
    selector = GemmSelector.load(layer.shape, H100_INFO, 4, tmp_path)
    configs = {selector.select(layer.problem(role, tokens, 16)) for role in (UP, DOWN_GRAD) for tokens in (1, 10**5)}
    assert configs == {GemmConfig(16, 64, 32, 4, 2), GemmConfig(64, 64, 32, 4, 2)}


def test_the_variable_gives_the_heuristic_another_cards_tables_or_a_smaller_card(monkeypatch, caplog):
    def selector_as(value, layer, actual=H100_INFO):
        monkeypatch.setenv(OVERRIDE, value)
        return gemm_selector(layer.shape, actual, 2)

    nvfp4 = experts("nvfp4", dtype=torch.float16)
    assert selector_as("", nvfp4).choose(nvfp4.problem(UP, 8, 16)).from_table and not caplog.messages
    assert not selector_as("heuristic", nvfp4).choose(nvfp4.problem(UP, 8, 16)).from_table
    assert H200 in selector_as("NVIDIA H200", nvfp4).table.path.name
    large = experts().problem(UP, 16384, 16)
    config = selector_as("RTX 4090", experts()).select(large)
    assert config.kernel == "grouped" and shared_memory_bytes(config, "bf16", 16, 2) <= 101_376
    assert selector_as("NVIDIA H200", experts(), DeviceInfo("NVIDIA L4", 101_376)).select(large).kernel == "grouped"
    assert caplog.text.count(f"{OVERRIDE} is set") == 3
    with pytest.raises(InputError, match="takes `heuristic` or"):
        selector_as("fastest", nvfp4)
