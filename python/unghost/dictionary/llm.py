"""The strategy that asks a language model behind an OpenAI-compatible URL."""

from collections.abc import Iterable
from contextlib import closing
from numbers import Real

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost.dictionary.answers import (
    CONFUSERS,
    CONTEXT,
    HIERARCHY,
    SIZES,
    Collected,
    Target,
    json_groups,
)
from unghost.dictionary.asking import ask_about_all
from unghost.dictionary.credentials import Credentials
from unghost.dictionary.endpoint import Endpoint
from unghost.dictionary.mapping import Dictionary
from unghost.dictionary.names import as_classes

# The three groups and their sizes follow Bilgiç et al. (2026), Appendix H; the wording is ours.
_QUESTION = """\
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
    credentials = Credentials(url, api_key_env)
    with closing(Endpoint(credentials, model, float(timeout))) as endpoint:
        return ask_about_all(
            labels,
            lambda target: _ask(endpoint, target, attempts),
            strategy="llm",
            provenance={"model": model, "server": credentials.server},
            source=f"{credentials.identity} {model}",
            workers=concurrency,
        )


def _ask(endpoint: Endpoint, target: Target, attempts: int) -> Collected:
    question = _QUESTION.format(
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
