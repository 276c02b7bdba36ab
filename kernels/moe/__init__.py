"""The fused MoE op, and its kernels other than the GEMMs."""
