"""Measures maps against labelled images, tunes OSP, and predicts which prompts will ghost."""

import lazy_loader

# The names in __init__.pyi are imported on first use, since a report imports no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
