"""The persistent, warp-specialized GEMM for Hopper. Start at `kernel.py`."""
