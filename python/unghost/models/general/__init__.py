"""Any vision tower, read from its library's own forward pass."""
