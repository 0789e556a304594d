"""A user study of maps with and without OSP: a page for people to take, and its analysis."""

import lazy_loader

# The names in __init__.pyi are imported on first use, since the analysis imports no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
