"""Attention: over the paged KV cache for rollouts, and over packed sequences for the update."""
