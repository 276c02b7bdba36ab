"""The GEMM kernels, with LoRA and weight dequantization inside, and the choice among them."""
