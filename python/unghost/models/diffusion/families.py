"""Which pipelines are supported, judged from names and configurations alone."""

from collections.abc import Iterable, Mapping
from typing import Any

from unghost._utils.errors import UnghostError

_SD = {"StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline"}
_XL = {"StableDiffusionXLPipeline", "StableDiffusionXLImg2ImgPipeline"}


def unsupported(name: str, reason: str) -> UnghostError:
    return UnghostError(
        f"{name} is not supported ({reason}): use a text-to-image pipeline of Stable Diffusion "
        "1.x, Stable Diffusion 2 (base or 768) or SDXL base."
    )


def is_xl(name: str, classes: Iterable[str]) -> bool:
    """Refuses any other family. `classes` are the pipeline's own class, then its bases."""
    listed = list(classes)
    if not (_SD | _XL).intersection(listed):
        raise unsupported(name, f"it is a {listed[0]}")
    return bool(_XL.intersection(listed))


def require_plain_unet(name: str, config: Mapping[str, Any], xl: bool) -> None:
    if config.get("in_channels", 4) != 4:
        raise unsupported(name, f"its UNet takes {config['in_channels']} channels, not 4")
    expected = {
        "addition_embed_type": "text_time" if xl else None,
        "class_embed_type": None,
        "num_class_embeds": None,
        "encoder_hid_dim_type": None,
    }
    for key, value in expected.items():
        if config.get(key) != value:
            raise unsupported(name, f"its UNet has {key}={config.get(key)!r}")
