"""The sort of token-expert pairs by expert."""

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO

pytest.importorskip("triton")
from trainer_ext.kernels.moe.permute import moe_permute


@pytest.mark.parametrize(("tokens", "experts"), [(300, 5), (1500, 5), (1500, 256)])
def test_pairs_are_sorted_stably_and_skipped_ones_get_no_row(tokens, experts):
    topk_ids = torch.randint(experts + 2, (tokens, 3), device=DEVICE)
    ids = topk_ids.flatten()
    expected = ids.argsort(stable=True)[: (ids < experts).sum()]
    result = moe_permute(topk_ids, experts, DEVICE_INFO)
    assert result.expert_offsets.tolist() == [0, *ids.bincount()[:experts].cumsum(0).tolist()]
    assert result.sorted_ids[: len(expected)].tolist() == expected.tolist()
    assert result.pair_rows[expected].tolist() == list(range(len(expected)))
    assert result.tile_counter.item() == 0
