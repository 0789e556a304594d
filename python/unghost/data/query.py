"""What to look for, where words will not do: a picture of it, or a vector."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost.data.files import describe, open_file
from unghost.data.images import ImageLike, digest, load_image
from unghost.data.labels import QueryName, check_prompt, prompt_text


class Query(QueryName):
    """A picture or a vector that goes wherever a prompt does.

    Make one with `from_image` or `from_vector`. As a string it is its name, by which results,
    figures and files call it. The model never reads the name.
    """

    images: tuple[Image.Image, ...] = ()
    vector: np.ndarray | None = None
    """Of unit length, in float32."""

    def __init__(self, *_: object, **__: object) -> None:
        raise UnghostError("Make a Query with Query.from_image(crop) or Query.from_vector(vector).")

    @classmethod
    def from_image(cls, image: ImageLike | Sequence[ImageLike], *, name: str = "image") -> Self:
        """Look for what a picture shows.

        Args:
            image: A path, a PIL image, an array or a tensor, cropped to the thing. A list of
                several stands for what they have in common.
            name: What results call it.
        """
        query = cls._named(name)
        listed: Sequence[Any] = image if isinstance(image, list | tuple) else [image]
        query.images = tuple(map(load_image, listed))
        if not query.images:
            raise UnghostError(f"The query {name!r:.60} has no image: give at least one.")
        return query

    @classmethod
    def from_vector(cls, vector: Any, *, name: str = "vector") -> Self:
        """Look for a direction among the model's embeddings. Its length does not matter.

        Args:
            vector: A tensor, an array or a list, as wide as the model's embeddings: the weights
                of a linear probe, or an embedding of an image or a text.
            name: What results call it.
        """
        query = cls._named(name)
        query.vector = _unit(vector, f"The vector of {name!r:.60}")
        return query

    @classmethod
    def _named(cls, name: str) -> Self:
        if not isinstance(name, str) or not name.strip():
            raise UnghostError(f"A query's name is text that is not empty, not {name!r:.40}.")
        check_prompt(name)
        return str.__new__(cls, name)

    @property
    def name(self) -> str:
        return str(self)

    def describe(self) -> dict[str, str]:
        """As JSON: enough to tell it from another of its name."""
        if self.vector is None:
            kind, content = "image", " ".join(map(digest, self.images)).encode()
        else:
            kind, content = "vector", self.vector.astype("<f4").tobytes()
        return {"kind": kind, "checksum": xxhash.xxh3_64_hexdigest(content)}


def _unit(vector: Any, what: str) -> np.ndarray:
    if hasattr(vector, "detach"):  # a tensor, on any device and in any precision
        vector = vector.detach().cpu()
        vector = vector.double() if vector.is_floating_point() else vector
    try:
        values = np.asarray(vector)
    except (TypeError, ValueError, RuntimeError):
        values = np.asarray(None)
    if values.dtype.kind not in "iuf":
        raise UnghostError(f"{what} must be real numbers, in a tensor, an array or a list.")
    if values.squeeze().ndim != 1 or not values.size:
        raise UnghostError(
            f"{what} has the shape {list(values.shape)}: give one vector, and a Query for each."
        )
    values = values.ravel().astype(np.float64)
    if not np.isfinite(values).all():
        raise UnghostError(f"{what} has NaN or infinity: check how it was computed.")
    if not values.any():
        raise UnghostError(f"{what} is all zeros, so it has no direction: give another.")
    values /= np.abs(values).max()  # or the squares could overflow
    unit = (values / np.linalg.norm(values)).astype(np.float32)
    unit.setflags(write=False)
    return unit


def read_query(given: str) -> Query:
    """From `FILE` or `NAME=FILE`. A .npy file is a vector, and any other a picture."""
    name, _, path = given.partition("=")
    if not path or os.path.exists(os.path.expanduser(given)):
        name, path = Path(given).stem, given
    if Path(path).suffix.lower() != ".npy":
        return Query.from_image(path, name=name)
    with open_file(path) as stream:
        try:
            vector = np.lib.format.read_array(stream, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            raise UnghostError(
                f"{describe(path)} is not an array of numbers: write it with numpy.save."
            ) from error
    return Query.from_vector(vector, name=name)


def describe_queries(prompts: Iterable[str]) -> dict[str, dict[str, str]]:
    """Those prompts that are no text, by name."""
    return {each.name: each.describe() for each in prompts if isinstance(each, Query)}


def only_texts(prompts: list[str], what: str) -> list[str]:
    if query := next((each for each in prompts if isinstance(each, Query)), None):
        raise UnghostError(f"{what} is about words, and {query!r:.60} is a Query: give text.")
    return prompts


def require_own_names(prompts: Sequence[str]) -> None:
    """Results go by name, so a query shares its name with nothing else."""
    names = [each for each in prompts if isinstance(each, Query)]
    taken = {each.casefold(): each for each in names}
    for prompt in prompts if names else ():
        for name in (prompt, prompt_text(prompt)):
            if taken.get(name.casefold(), prompt) is not prompt:
                raise UnghostError(
                    f"A query and another prompt are both called {prompt!r:.60}: give each query "
                    "a name of its own."
                )
