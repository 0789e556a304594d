"""Overlays and masks as PNG files. Each is drawn only as it is written, to spare memory."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from unghost._utils.claims import Writers
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location

_LONGEST_NAME_BYTES = 28


def require_folder(folder: Location) -> None:
    if Path(folder).suffix.lower() in (".png", ".jpg", ".jpeg") and not os.path.isdir(folder):
        raise UnghostError(
            f"save takes a folder, not {Path(folder).name!r}: for one picture, use "
            "overlay(...).save(path)."
        )


def as_png(draw: Callable[[], Image.Image]) -> Callable[[BinaryIO], None]:
    return lambda stream: draw().save(stream, "PNG")


def mask_image(mask: np.ndarray) -> Image.Image:
    return Image.fromarray(mask.astype(np.uint8) * np.uint8(255))


def for_each_prompt(
    kind: str, prompts: Sequence[str], draw: Callable[[int], Image.Image]
) -> Writers:
    """Named as in `.2-hot-dog.mask.png`. The number keeps apart prompts that are spelt alike."""

    def file(index: int) -> tuple[str, Callable[[BinaryIO], None]]:
        words = re.sub(r"\W+", "-", prompts[index]).encode()[:_LONGEST_NAME_BYTES]
        name = f"{index + 1}-{words.decode(errors='ignore').strip('-')}".rstrip("-")
        return f".{name}.{kind}.png", as_png(lambda: draw(index))

    return {f"{kind}-{index + 1}": file(index) for index in range(len(prompts))}
