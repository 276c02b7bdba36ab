"""A short, seeded run of `benchmarks/learning.py`."""

import pytest
from learning import grpo, pretrained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def partly_right():
    return pretrained(0)


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_held_out_accuracy_rises(partly_right, format):
    result = grpo(partly_right, "trainer_ext", seed=0, steps=30, weight_format=format)
    assert result["after"] > result["before"] + 0.06
