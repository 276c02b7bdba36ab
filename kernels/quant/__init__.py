"""Block FP8, NVFP4 and MXFP4. `operands.Weight` describes how each is stored."""
