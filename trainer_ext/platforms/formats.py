"""The names of the weight formats. This module imports no torch, so that `--help` can list them."""

from typing import Literal, get_args

WeightFormat = Literal["bf16", "fp8", "nvfp4", "mxfp4"]
FORMATS: tuple[str, ...] = get_args(WeightFormat)
# What a `weight_format` setting takes. auto is the checkpoint's own format.
FORMAT_CHOICES = ("auto", *FORMATS)
