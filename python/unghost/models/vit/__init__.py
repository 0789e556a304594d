"""Dual encoders, and their plain ViTs as described over the weights that a library holds."""
