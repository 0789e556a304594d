"""Asking a language model about every class: caching, concurrency, progress and reporting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from typing import Any

from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost.data import wordnet
from unghost.data.labels import readable
from unghost.dictionary.answer_cache import AnswerCache
from unghost.dictionary.answers import Collected, Target
from unghost.dictionary.mapping import Dictionary, assemble
from unghost.dictionary.names import report_missing
from unghost.dictionary.senses import names


class NoAnswerError(UnghostError):
    """One target went unanswered, and the others may fare better."""


def ask_about_all(
    labels: Sequence[str],
    ask: Callable[[Target], Collected],
    *,
    strategy: str,
    provenance: dict[str, Any],
    source: str,
    workers: int = 1,
) -> Dictionary:
    targets = {label: _target(label) for label in labels}
    cache = AnswerCache(source)
    answers = {target: words for target in targets.values() if (words := cache.get(target))}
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
            cache.put(target, words)
            answers[target] = words

    try:
        with (
            progress("Asking the model", len(pending), show=bool(pending)) as step,
            _mapper(min(workers, len(pending))) as each,
        ):
            for _ in each(settle, pending):
                step(1)
    except UnghostError as error:
        done = f" {len(answers)} answers are cached: run again to resume." if answers else ""
        raise UnghostError(f"{error}{done}") from None

    missing = {label: failures[target] for label, target in targets.items() if target in failures}
    report_missing(missing, len(labels))
    entries = {label: answers[t].groups for label, t in targets.items() if label not in missing}
    return assemble(strategy, provenance | {"model_written": True, "missing": missing}, entries)


@contextmanager
def _mapper(workers: int) -> Iterator[Callable[..., Iterator[Any]]]:
    if workers <= 1:
        yield map
        return
    # Unlike an executor's, these threads are daemons: Ctrl-C does not wait for a slow server.
    with ThreadPool(workers) as pool:
        yield pool.imap_unordered


def _target(label: str) -> Target:
    name = readable(label)
    if stated := wordnet.stated_sense(label):
        try:
            sense = wordnet.synset(stated)
        except UnghostError:
            return Target(name)
        return Target(name, sense.definition(), tuple(sorted(names(sense))))
    return Target(name)
