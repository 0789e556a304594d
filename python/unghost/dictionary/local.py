"""The strategy that asks a transformers chat model on this machine."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from unghost._utils import checks
from unghost.dictionary.answers import (
    CONFUSERS,
    CONTEXT,
    HIERARCHY,
    SIZES,
    Collected,
    Target,
    listed_items,
)
from unghost.dictionary.asking import ask_about_all
from unghost.dictionary.mapping import Dictionary
from unghost.dictionary.names import as_classes

if TYPE_CHECKING:
    import torch

    from unghost.models.auxiliary.chat import ChatModel

# Small models cannot write the JSON, but they can continue one list that has been begun for them.
# A step is a group, the size to fill it to, and what to list.
_STEPS = (
    (HIERARCHY, SIZES[HIERARCHY] // 2, "general categories that a {} belongs to"),
    (HIERARCHY, SIZES[HIERARCHY], "specific types of {}"),
    (CONFUSERS, SIZES[CONFUSERS], "other things that look like a {}"),
    (CONTEXT, SIZES[CONTEXT], "objects and places that are often seen near a {}"),
)
_QUESTION = "{gloss}List {count} {what}. Give only their names, one or two words each."
_OPENING = "Here are the names of {count} {what}:\n\n"
_TOKENS_PER_ITEM = 8


def from_local_model(
    classes: Iterable[str],
    *,
    model: str | os.PathLike[str],
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype" = "float32",
    allow_pickle: bool = False,
    attempts: int = 6,
) -> Dictionary:
    """Ask a local chat model for the three groups of `from_llm`, with the same checks and cache.

    Args:
        classes: Names or WordNet ids.
        model: A hub name or a folder. Its own code is never run.
        device: By default, the best available.
        dtype: float32, float16 or bfloat16.
        allow_pickle: Accept weights that are not safetensors.
        attempts: The most answers to ask for, per list, to fill it.
    """
    from unghost.models.auxiliary.chat import ChatModel

    labels = as_classes(classes)
    attempts = checks.whole_number(attempts, "attempts")
    name = os.path.expanduser(model)
    chat = ChatModel(name, device=device, dtype=dtype, allow_pickle=allow_pickle)
    return ask_about_all(
        labels,
        lambda target: _ask(chat, target, attempts),
        strategy="local",
        provenance={"model": Path(name).resolve().name if os.path.isdir(name) else name},
        source=chat.fingerprint,
    )


def _ask(chat: "ChatModel", target: Target, attempts: int) -> Collected:
    words = Collected(target)
    gloss = f'Here, "{target.name}" means: {target.gloss}. ' if target.gloss else ""
    for group, size, phrase in _STEPS:
        start, what = len(words.groups[group]), phrase.format(target.name)
        question = _QUESTION.format(gloss=gloss, count=size - start, what=what)
        for attempt in range(attempts):
            # Going on from the words so far avoids repeats; starting afresh gets out of a rut.
            kept = words.groups[group][start:] if attempt % 2 else []
            opening = _OPENING.format(count=size - start, what=what)
            opening += "".join(f"{n}. {word}\n" for n, word in enumerate(kept, 1))
            text = chat.reply(
                question,
                opening=f"{opening}{len(kept) + 1}.",
                max_tokens=_TOKENS_PER_ITEM * (size - start - len(kept) + 3),
                # By the question, so that an entry does not depend on the other classes.
                seed=zlib.crc32(f"{attempt} {question}".encode(errors="replace")),
            )
            words.add(group, listed_items(f"1. {text}"), up_to=size)
            if len(words.groups[group]) == size:
                break
        else:
            break  # the entry cannot be completed now
    return words
