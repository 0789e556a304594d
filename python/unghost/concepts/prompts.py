"""What the model is asked, and how its answers are read."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from unghost.concepts.words import is_repeating, named
from unghost.data.spans import phrase_pattern, words_of
from unghost.models.lvlm import LVLM, ImagePrefix, Question

# The naming prompt and P1 to P4 are those of Appendix B of the CGDL paper.
NAMING = (
    "Identify every visible object, item, concept, and pattern in the image. "
    "Output only a single-word, comma-separated list. No explanations or sentences."
)
_NAMING_AGAIN = ("What objects are in the image?", "In this image we can see")
GUIDED = {
    # Ours. To the paper's, a small model says yes whatever the crop shows.
    "yes-no": "Does the image contain a {}? Answer yes or no.",
    "P1": "Detect whether the image contains {}. If yes, return {}; otherwise, return UNK.",
    "P2": "Does the image contain {}? If yes, output {}; otherwise, output No-{}.",
    "P3": "Is there a clear instance of {} in this image? Reply with {} or thing, nothing else.",
    "P4": "Recognize whether the concept {} is present in the picture. "
    "Use only {} or UNK as your answer.",
}
DEFAULT_PROMPT = "yes-no"
CAPTION = "Describe the image in one sentence."
SUBJECT, SUBJECT_OPENING = "What is in the image?", "The image shows a"
_NAMING_TOKENS, _VERDICT_TOKENS = 64, 12
_REFUSALS = {"no", "unk", "unknown", "thing", "none", "nothing"}
_NEGATION = re.compile(r"\b(?:no|not|none|nothing|never|cannot|without|absent|unk)\b|n['\u2019]t\b")


def guided(prompt: str, concept: str) -> str:
    return GUIDED[prompt].replace("{}", concept)


def about(concept: str) -> str:
    """A question that brings a concept to mind without an image."""
    return f"I have an image of a {concept}. {SUBJECT}"


def verdict(answer: str, concept: str) -> bool | None:
    """Whether the answer says that the concept is there. `None` if it says neither."""
    said, name = words_of(answer), words_of(concept)
    if not said:
        return None
    if said == name or said[0] == "yes" or said[:2] == ["answer", "yes"]:
        return True
    if said[0] in _REFUSALS and said[: len(name)] != name:
        return False
    rest, mentions = phrase_pattern(concept.casefold()).subn(" ", answer.casefold())
    if _NEGATION.search(rest) or said == words_of(f"no{concept}"):
        return False
    return True if mentions else None


def is_settled(answer: str, concept: str) -> bool:
    """Whether more tokens could not change the verdict. "No" may yet become "Noodles"."""
    first = re.match(r"\W*([^\W_]+)[\W_]", answer.casefold())
    return bool(first and first[1] in {"yes", *_REFUSALS}.difference(words_of(concept)[:1]))


def judge(
    model: LVLM, questions: Sequence[Question], concepts: Sequence[str]
) -> list[tuple[str, bool | None, Tensor]]:
    """The model's own answer and verdict, with the residuals of that verdict in fixed words.

    Models say "Yes." where the prompt asks for the name, and every concept's "Yes." is alike.
    """
    left = [_VERDICT_TOKENS + len(concept) // 2 for concept in concepts]

    def is_done(row: int, text: str) -> bool:
        left[row] -= 1
        return not left[row] or is_settled(text, concepts[row])

    dialogue = model.read(questions)
    answers = dialogue.generate(max(left), is_done)
    verdicts = [verdict(a.text, c) for a, c in zip(answers, concepts, strict=True)]
    endings = [_forced(c, bool(v)) for c, v in zip(concepts, verdicts, strict=True)]
    forced = dialogue.force(endings)
    return [(a.text, v, f.residuals) for a, v, f in zip(answers, verdicts, forced, strict=True)]


def subjects(model: LVLM, prefixes: Sequence[ImagePrefix]) -> Tensor:
    """For each image, the residual that predicts its subject, after words that name none."""
    dialogue = model.read([Question(prefix, SUBJECT, SUBJECT_OPENING) for prefix in prefixes])
    return dialogue.next_residuals()


def unseen(model: LVLM, prompt: str, concepts: Sequence[str]) -> Tensor:
    """For each concept, the row that a positive crop would have with no image at all."""
    dialogue = model.read([Question(None, guided(prompt, concept)) for concept in concepts])
    forced = dialogue.force([_forced(concept, True) for concept in concepts])
    return torch.stack([answer.residuals.mean(0) for answer in forced])


def _forced(concept: str, present: bool) -> tuple[str, str]:
    """The lead-in and the ending whose residuals stand for a verdict, however it was worded."""
    return ("Yes, the image contains a", concept) if present else ("", f"No-{concept}")


def list_names(model: LVLM, prefixes: Sequence[ImagePrefix]) -> list[list[str]]:
    """A small model reads "single-word list" as "a single word", and is then asked again."""

    def ask(rows: Sequence[int], prompt: str, opening: str = "") -> Iterator[list[str]]:
        dialogue = model.read([Question(prefixes[i], prompt, opening) for i in rows])
        for answer in dialogue.generate(_NAMING_TOKENS, lambda _, text: is_repeating(text)):
            cut_short = len(answer.tokens) == _NAMING_TOKENS or is_repeating(answer.text)
            yield named(answer.text, cut_short=cut_short)

    names = list(ask(range(len(prefixes)), NAMING))
    if terse := [i for i, listed in enumerate(names) if len(listed) < 2]:
        for i, more in zip(terse, ask(terse, *_NAMING_AGAIN), strict=True):
            names[i] += more
    return names
