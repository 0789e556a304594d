"""Loads a transformers model safely and whole."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from unghost._utils.errors import UnghostError
from unghost.models import hub

_READ_TOO = ("generation_config.json", "adapter_config.json", "adapter_model.safetensors")


def load_checkpoint(
    kind: Any,
    name: str,
    dtype: torch.dtype,
    allow_pickle: bool,
    *,
    device: torch.device | None = None,
    unused: tuple[str, ...] = (),
    remedy: str = "save the whole model",
) -> Any:
    """A missing weight would be left random, so it is an error unless its prefix is `unused`."""
    folder = hub.download_weights(name, hub.TRANSFORMERS_WEIGHTS, allow_pickle, also=_READ_TOO)
    # Weights that were made in the caller's inference mode could give no gradients.
    with hub.explained(name), quiet_transformers(), torch.inference_mode(False):
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=None if allow_pickle else True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if device is not None:
            model.to(device)
    missing = [key for key in report["missing_keys"] if not key.startswith(unused)]
    require_whole(f"The checkpoint of {name}", missing, remedy)
    return model


def load_tokenizer(name: str) -> Any:
    import transformers

    with hub.explained(name, "the tokenizer of "), quiet_transformers():
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def require_whole(what: str, missing: Collection[str], remedy: str) -> None:
    if missing:
        raise UnghostError(
            f"{what} lacks {len(missing)} weights, such as {min(missing)}: {remedy}."
        )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """transformers warns about stock SigLIP configurations; what matters is checked here."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # Its own switch for the "Loading weights" bar would also hide the progress of downloads.
    earlier = logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(earlier)
