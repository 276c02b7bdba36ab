"""The grouped GEMM's configs: the lookup in a table, the heuristic, and the fit to shared memory."""

import pytest
from support.kernel_cases import H100_INFO

from trainer_ext.kernels.gemm.config import (
    DOWN,
    DOWN_GRAD,
    UP,
    ConfigTable,
    GemmConfig,
    LayerShape,
    heuristic_config,
    shared_memory_bytes,
)
from trainer_ext.kernels.gemm.tables import load_config_table
from trainer_ext.kernels.operands import DeviceInfo

SMALL = GemmConfig(16, 32, 32, 4, 2)
LARGE = GemmConfig(128, 256, 128, 8, 4)


def test_a_lookup_takes_the_nearest_entry_on_a_log_scale_or_else_the_heuristic():
    shape = LayerShape(8, 768)
    table = ConfigTable(shape, DeviceInfo("Some GPU", 2**20), measured={"up": {1.0: SMALL, 100.0: LARGE}})
    assert [table.lookup(UP, 8 * rows, 16) for rows in (1, 8, 12, 10**4)] == [SMALL, SMALL, LARGE, LARGE]
    assert table.lookup(DOWN, 8, 16) == heuristic_config(DOWN, 1, shape)


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("measured", [{}, {"up": {64.0: LARGE}}], ids=["heuristic", "table"])
def test_configs_are_fitted_to_a_gb10s_shared_memory(format, measured, caplog):
    table = ConfigTable(LayerShape(128, 768, format=format), DeviceInfo("NVIDIA GB10", 101_376), 2, measured)
    for m in (8, 512, 8192, 10**6):
        assert shared_memory_bytes(table.lookup(UP, m, 32), format, 32, 2) <= 101_376
    assert caplog.text.count("shrink to fit") == 1


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4"])
def test_fp32_activations_take_fp32s_small_tiles_whatever_the_weights(format, tmp_path):
    table = load_config_table(LayerShape(128, 768, format=format), H100_INFO, 4, tmp_path)
    configs = {table.lookup(role, m, 16) for role in (UP, DOWN_GRAD) for m in (8, 10**6)}
    assert configs == {GemmConfig(16, 64, 32, 4, 2), GemmConfig(64, 64, 32, 4, 2)}
