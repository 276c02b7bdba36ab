"""The sort of token-expert pairs by expert."""

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO, nan_filled_memory  # noqa: F401

pytest.importorskip("triton")
from trainer_ext.kernels.moe.permute import moe_permute


@pytest.mark.usefixtures("nan_filled_memory")
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("tokens", "experts"), [(7, 5), (300, 5), (1500, 5), (1500, 256)])
def test_pairs_are_sorted_stably_and_skipped_ones_get_no_row(tokens, experts, is_padded):
    topk_ids = torch.randint(experts + 2, (tokens, 3), device=DEVICE)
    padding_mask = torch.arange(tokens, device=DEVICE)[:, None] % 3 == 1 if is_padded else None
    ids = (topk_ids.masked_fill(padding_mask, experts) if is_padded else topk_ids).flatten()
    expected = ids.argsort(stable=True)[: (ids < experts).sum()]
    result = moe_permute(topk_ids, experts, DEVICE_INFO, padding_mask)
    assert result.expert_offsets.tolist() == [0, *ids.bincount(minlength=experts)[:experts].cumsum(0).tolist()]
    assert result.sorted_ids[: len(expected)].tolist() == expected.tolist()
    assert result.pair_rows[expected].tolist() == list(range(len(expected)))
    assert (result.pair_rows[ids >= experts] == -1).all()
    assert result.tile_counter.item() == 0
    assert not result.overlap_counters.any()
