"""The entry point for a chat model's answers."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost.attribution.grids import min_max
from unghost.chat.explanation import ChatExplanation, Phrase
from unghost.chat.methods import DEFAULT_METHOD, METHODS
from unghost.chat.phrases import Mention, mention_of, mentions
from unghost.chat.sight import Sight, Statement, Verdict
from unghost.data.images import ImageLike, load_image
from unghost.data.spans import find_words
from unghost.models.lvlm.dialogue import Question
from unghost.models.lvlm.loading import load_lvlm, wrap_lvlm
from unghost.models.lvlm.model import LVLM
from unghost.models.runtime import not_finite, plain_computation

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_QUESTION = "Describe this image."
MAX_TOKENS = 256


class ChatExplainer:
    """Shows whether, and where, a chat model sees what it says.

    Make one with `from_pretrained` or `from_model`.
    """

    def __init__(self, adapter: LVLM) -> None:
        if not isinstance(adapter, LVLM):
            raise UnghostError(
                "Make a ChatExplainer with from_pretrained(name) or from_model(model, processor)."
            )
        self.adapter = adapter

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        allow_pickle: bool = False,
    ) -> "ChatExplainer":
        """Load a model.

        Args:
            name: A Hugging Face name or a folder.
            device: By default CUDA, else MPS, else the CPU.
            dtype: float32, float16 or bfloat16. By default half precision on CUDA, else float32.
            allow_pickle: Accept weights that are not safetensors.
        """
        return cls(load_lvlm(name, device=device, dtype=dtype, allow_pickle=allow_pickle))

    @classmethod
    def from_model(cls, model: Any, processor: Any) -> "ChatExplainer":
        """Explain a model you have loaded, where it is. It is neither copied nor changed.

        Args:
            model: What `AutoModelForImageTextToText` gives.
            processor: What `AutoProcessor` gives.
        """
        return cls(wrap_lvlm(model, processor))

    def explain(
        self,
        image: ImageLike,
        question: str = DEFAULT_QUESTION,
        *,
        answer: str | None = None,
        phrases: str | Iterable[str] | None = None,
        method: str = DEFAULT_METHOD,
        max_tokens: int = MAX_TOKENS,
        split: bool = False,
    ) -> ChatExplanation:
        """A grounding score and a map for each phrase of an answer.

        Args:
            image: A path, a PIL image, an array or a tensor.
            question: What the model is asked.
            answer: Explain this answer, and not the model's own.
            phrases: Judge these words of the answer, and not those that unghost finds.
            method: "probe", or a baseline: "ask", "probability", "lens" or "tam".
            max_tokens: Where the model's own answer is cut off.
            split: Show the model the photo in parts too, as its own processor would. It is slower.
        """
        request = Request.checked(question, answer, phrases, method, max_tokens)
        return self.view(image, split=split).explain(request)

    # The rest serves unghost's own jobs, and may change.

    def view(self, image: ImageLike, *, split: bool = False) -> "View":
        checks.flag(split, "split")
        photo, model = load_image(image), self.adapter
        with plain_computation(model.device):
            sight = Sight(model, model.inspect(model.encode(photo, split=split)))
        return View(photo, sight, split)

    def __repr__(self) -> str:
        return f"ChatExplainer({self.adapter.name!r}, device={str(self.adapter.device)!r})"


class DeferredChatExplainer(ChatExplainer):
    """Loads on first use, so that a command reports a mistake in its flags without waiting."""

    def __init__(self, load: Callable[[], ChatExplainer]) -> None:
        self._load = load

    @cached_property
    def adapter(self) -> LVLM:  # type: ignore[override]
        return self._load().adapter


@dataclass(frozen=True)
class Request:
    """What `explain` is asked about a photo."""

    question: str
    answer: str | None
    phrases: list[str] | None
    method: str
    max_tokens: int

    @classmethod
    def checked(
        cls,
        question: str,
        answer: str | None,
        phrases: str | Iterable[str] | None,
        method: str,
        max_tokens: int,
    ) -> "Request":
        """As far as it can be without a model."""
        checks.one_of(method, METHODS, "method")
        checks.whole_number(max_tokens, "max_tokens")
        wanted = None if phrases is None else _as_phrases(phrases)
        _require_text(question, "question")
        if answer is not None:
            _require_text(answer, "answer")
            _named(answer, question, wanted or [])
        return cls(question, answer, wanted, method, max_tokens)


class View:
    """A photo that the model has read: any number of answers and methods share that pass."""

    def __init__(self, image: Image.Image, sight: Sight, split: bool = False) -> None:
        self.image, self.sight, self.split = image, sight, split

    def explain(self, request: Request, own: tuple[str, bool] | None = None) -> ChatExplanation:
        """`own` is what `answer` gave for this request, if the caller has kept it."""
        question, wanted = request.question, request.phrases
        if request.answer is None:
            said, cut_short = own or self.answer(question, request.max_tokens)
        else:
            said, cut_short = request.answer, False
        found = mentions(said, question) if wanted is None else _named(said, question, wanted)
        (judged,) = self.judge([Statement(question, said, found)], request.method)
        return ChatExplanation(
            image=self.image,
            question=question,
            answer=said,
            phrases=judged,
            given=request.answer is not None,
            cut_short=cut_short,
            model=self.sight.model.name,
            method=request.method,
            split=self.split,
        )

    def answer(self, question: str, max_tokens: int = MAX_TOKENS) -> tuple[str, bool]:
        """The model's greedy answer, and whether it was cut short."""
        return answers([self], question, max_tokens)[0]

    def judge(self, statements: Sequence[Statement], method: str) -> list[list[Phrase]]:
        model, judged = self.sight.model, [s for s in statements if s.mentions]
        with plain_computation(model.device):
            verdicts = iter(METHODS[method].judge(self.sight, judged) if judged else [])
            return [
                [self._phrase(s.answer, mention, next(verdicts)) for mention in s.mentions]
                for s in statements
            ]

    def _phrase(self, answer: str, mention: Mention, verdict: Verdict) -> Phrase:
        grid = None if verdict.grid is None else verdict.grid.to("cpu", torch.float32)
        if not math.isfinite(verdict.grounding) or not (grid is None or grid.isfinite().all()):
            raise not_finite(self.sight.model.name)
        return Phrase(
            text=answer[mention.start : mention.end],
            start=mention.start,
            end=mention.end,
            claim=mention.claim,
            subject=mention.subject,
            grounding=verdict.grounding,
            grid=None if grid is None else min_max(grid, -math.inf) * verdict.grounding,
            _size=(self.image.height, self.image.width),
        )


def answers(
    views: Sequence[View], question: str | Sequence[str], max_tokens: int
) -> list[tuple[str, bool]]:
    """`View.answer` for several photos of one model, which is far quicker than one by one."""
    model = views[0].sight.model
    asked = zip(
        views, [question] * len(views) if isinstance(question, str) else question, strict=True
    )
    with plain_computation(model.device):
        dialogue = model.read([Question(view.sight.inspection.prefix, q) for view, q in asked])
        said = dialogue.generate(max_tokens)
    return [(answer.text.strip(), len(answer.tokens) == max_tokens) for answer in said]


def _named(answer: str, question: str, phrases: Sequence[str]) -> list[Mention]:
    found = set()
    for words in phrases:
        if not (span := find_words(answer, words)):
            raise UnghostError(
                f"The answer {answer[:200]!r} does not say {words!r}: give an answer that does."
            )
        found.add(mention_of(answer, *span, question))
    return sorted(found, key=lambda mention: (mention.start, mention.end))


def _as_phrases(phrases: str | Iterable[str]) -> list[str]:
    listed = (
        list(phrases)
        if isinstance(phrases, Iterable) and not isinstance(phrases, str)
        else [phrases]
    )
    if not listed:
        raise UnghostError("phrases is empty: name some words of the answer, or leave it out.")
    for words in listed:
        _require_text(words, "phrase")
    return listed


def _require_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise UnghostError(f"The {name} must be text, not {type(text).__name__}.")
    if not text.strip():
        raise UnghostError(f"The {name} is empty: write one.")
