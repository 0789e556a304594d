"""Adapters from the libraries' models to the protocols of `base.py`."""
