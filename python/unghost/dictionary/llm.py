"""The two strategies that ask a language model: a served one, or one on this machine."""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from multiprocessing.pool import ThreadPool
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unghost._utils import checks
from unghost._utils.cache import Cache, digest
from unghost._utils.errors import UnghostError, import_extra
from unghost._utils.loops import progress
from unghost.data.labels import prompt_text
from unghost.dictionary.answers import (
    CONFUSERS,
    CONTEXT,
    HIERARCHY,
    SIZES,
    Collected,
    NoAnswerError,
    Target,
    json_groups,
    listed_items,
)
from unghost.dictionary.distractors import Dictionary, assemble
from unghost.dictionary.vocabulary import as_classes, report_missing
from unghost.dictionary.wordnet import lemmas, stated_synset

if TYPE_CHECKING:
    import torch

    from unghost.dictionary.endpoint import Endpoint
    from unghost.models.auxiliary.chat import ChatModel

# The three groups and their sizes follow Bilgiç et al. (2026), Appendix H; the wording is ours.
_JSON_QUESTION = """\
An image model must locate "{name}"{gloss} in photographs without being misled by other things. \
Name those other things, as one JSON object with three lists of strings:

"{confusers}": {sizes[0]} things whose shape, colour or texture could pass for it in a photo.
"{context}": {sizes[1]} other objects or surroundings that often share a photo with it.
"{hierarchy}": {half} wider categories that include it, then {half} narrower kinds of it.

Write each item as a concrete English noun of one or two words. Use no item twice, and leave out \
"{name}" and its synonyms. Reply with the JSON object alone."""
_AGAIN = "\n\nAn earlier reply had only {lacking} that kept these rules."
_TAKEN = " These are taken, so choose others: {words}."
_LONGEST_TIMEOUT_S = 86_400

# Small models cannot write the JSON, but they can continue one list that has been begun for them.
# A step is a group, the size to fill it to, and what to list.
_STEPS = (
    (HIERARCHY, SIZES[HIERARCHY] // 2, "general categories that a {} belongs to"),
    (HIERARCHY, SIZES[HIERARCHY], "specific types of {}"),
    (CONFUSERS, SIZES[CONFUSERS], "other things that look like a {}"),
    (CONTEXT, SIZES[CONTEXT], "objects and places that are often seen near a {}"),
)
_LIST_QUESTION = "{gloss}List {count} {what}. Give only their names, one or two words each."
_OPENING = "Here are the names of {count} {what}:\n\n"
_TOKENS_PER_ITEM = 8


def from_llm(
    classes: Iterable[str],
    *,
    url: str,
    model: str,
    api_key_env: str | None = None,
    timeout: float = 120,
    attempts: int = 3,
    concurrency: int = 4,
) -> Dictionary:
    """Ask a served model for 15 look-alikes, 15 context words and 10 relatives of each class.

    Answers are cached, so calling again resumes. A class with no valid answer is warned of, and
    listed in `provenance["missing"]`.

    Args:
        classes: Names or WordNet ids. They are sent to the server.
        url: The base of an OpenAI-compatible API, such as ``http://localhost:8000/v1``.
        model: The model's name on that server.
        api_key_env: The name of the environment variable that holds the key. By default
            ``UNGHOST_API_KEY``, and no key is sent if that is not set.
        timeout: Seconds to wait for one reply.
        attempts: The most answers to ask for, per class, to fill its groups.
        concurrency: The most requests at a time.
    """
    labels = as_classes(classes)
    attempts = checks.whole_number(attempts, "attempts")
    concurrency = checks.whole_number(concurrency, "concurrency")
    if not isinstance(model, str) or not model.strip():
        raise UnghostError("The model must be its name on the server, such as 'gpt-oss-120b'.")
    if not isinstance(timeout, Real) or not 0 < float(timeout) <= _LONGEST_TIMEOUT_S:
        raise UnghostError(f"timeout must be seconds, above 0 and up to a day, not {timeout!r}.")
    import_extra("openai", "llm")
    from unghost.dictionary.endpoint import Endpoint

    with closing(Endpoint(url, api_key_env, model, float(timeout))) as endpoint:
        return _ask_about_all(
            labels,
            lambda target: _ask_served(endpoint, target, attempts),
            strategy="llm",
            provenance={"model": model, "server": endpoint.server},
            source=f"{endpoint.identity} {model}",
            workers=concurrency,
        )


def _ask_served(endpoint: "Endpoint", target: Target, attempts: int) -> Collected:
    question = _JSON_QUESTION.format(
        name=target.name,
        gloss=f" ({target.gloss})" if target.gloss else "",
        confusers=CONFUSERS,
        context=CONTEXT,
        hierarchy=HIERARCHY,
        sizes=list(SIZES.values()),
        half=SIZES[HIERARCHY] // 2,
    )
    words, feedback = Collected(target), ""
    for _ in range(attempts):
        for group, items in json_groups(endpoint.complete(question + feedback)).items():
            words.add(group, items)
        if not (lacking := words.shortfall()):
            break
        taken = ", ".join(word for group in words.groups.values() for word in group)
        feedback = _AGAIN.format(lacking=lacking) + (_TAKEN.format(words=taken) if taken else "")
    return words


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
    return _ask_about_all(
        labels,
        lambda target: _ask_local(chat, target, attempts),
        strategy="local",
        provenance={"model": Path(name).resolve().name if os.path.isdir(name) else name},
        source=chat.fingerprint,
    )


def _ask_local(chat: "ChatModel", target: Target, attempts: int) -> Collected:
    words = Collected(target)
    gloss = f'Here, "{target.name}" means: {target.gloss}. ' if target.gloss else ""
    for group, size, phrase in _STEPS:
        start, what = len(words.groups[group]), phrase.format(target.name)
        question = _LIST_QUESTION.format(gloss=gloss, count=size - start, what=what)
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


def _ask_about_all(
    labels: Sequence[str],
    ask: Callable[[Target], Collected],
    *,
    strategy: str,
    provenance: dict[str, Any],
    source: str,
    workers: int = 1,
) -> Dictionary:
    targets = {label: _target(label) for label in labels}
    cache = Cache("answers", source)
    answers = _cached(cache, targets.values())
    pending = [target for target in dict.fromkeys(targets.values()) if target not in answers]
    failures: dict[Target, str] = {}

    def settle(target: Target) -> None:
        try:
            words = ask(target)
        except NoAnswerError as error:
            failures[target] = str(error)
            return
        if lacking := words.shortfall():
            failures[target] = f"the model gave only {lacking}; allow more attempts"
        else:
            cache.put({_key(target): json.dumps(words.groups).encode()})
            answers[target] = words

    workers = min(workers, len(pending))
    try:
        with (
            progress("Asking the model", len(pending), show=bool(pending)) as step,
            # Unlike an executor's, these threads are daemons: Ctrl-C does not wait for a server.
            ThreadPool(workers) if workers > 1 else nullcontext() as pool,
        ):
            for _ in (pool.imap_unordered if pool else map)(settle, pending):
                step(1)
    except UnghostError as error:
        done = f" {len(answers)} answers are cached: run again to resume." if answers else ""
        raise UnghostError(f"{error}{done}") from None

    missing = {label: failures[target] for label, target in targets.items() if target in failures}
    report_missing(missing, len(labels))
    entries = {label: answers[t].groups for label, t in targets.items() if label not in missing}
    return assemble(strategy, provenance | {"model_written": True, "missing": missing}, entries)


def _target(label: str) -> Target:
    name = prompt_text(label)
    if (sense := stated_synset(label)) is None:
        return Target(name)
    return Target(name, sense.definition(), tuple(sorted(lemmas(sense))))


def _cached(cache: Cache, targets: Iterable[Target]) -> dict[Target, Collected]:
    keys = {_key(target): target for target in targets}
    stored, answers = cache.get(keys), {}
    for key, target in keys.items():
        # Version 0.1.0 kept a file for each target. A missing or damaged one is no answer.
        file = cache.path.with_suffix("") / f"{key}.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            groups, words = json.loads(stored.get(key) or file.read_bytes()), Collected(target)
            for group in SIZES:
                words.add(group, groups[group])
            if not words.shortfall():
                answers[target] = words
    return answers


def _key(target: Target) -> str:
    return digest(json.dumps([target.name, target.gloss]))
