"""Stable Diffusion pipelines, read through their UNet's cross-attention."""
