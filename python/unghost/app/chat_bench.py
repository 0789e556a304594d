"""The chat tab's logic: the model loads at the first question, and reads a photo once."""

import threading
from collections.abc import Callable
from functools import partial

from PIL import Image

from unghost._utils.errors import UnghostError
from unghost.app.controls import check_limits
from unghost.app.workbench import Recent, with_notes
from unghost.chat.explainer import ChatExplainer, Request, View
from unghost.chat.explanation import ChatExplanation
from unghost.data.images import digest, shrunk

LONGEST_QUESTION, LONGEST_ANSWER, MOST_TOKENS, MOST_PHRASES = 1000, 4000, 1024, 40
LONGEST_SIDE = 2048
_MOST_ANSWERS = 128
_STOPPED = "The app was stopped."


class ChatBench:
    """Safe to share between tabs. `lock` is the `Workbench`'s: both set process-wide state."""

    def __init__(
        self,
        load: Callable[[], ChatExplainer],
        model: str,
        lock: threading.Lock,
        *,
        most_photos: int = 3,
    ) -> None:
        self._load, self.model, self._lock = load, model, lock
        self._explainer: ChatExplainer | None = None
        self._is_stopped = False
        self._views: Recent[View] = Recent(most_photos)
        self._answers: Recent[tuple[str, bool]] = Recent(_MOST_ANSWERS)
        # So that a download or a reload judges nothing again.
        self._judged: Recent[tuple[ChatExplanation, list[str]]] = Recent(1)

    def explain(
        self, photo: Image.Image, request: Request, split: bool = False
    ) -> tuple[ChatExplanation, list[str]]:
        """With any warnings. A model that fails to load is tried again at the next question."""
        _check_size(request)
        image = shrunk(photo, LONGEST_SIDE)
        seen, asked = (digest(image), split), (request.question, request.max_tokens)

        def judge() -> ChatExplanation:
            explainer = self._explainer = self._explainer or self._load()
            if self._is_stopped:  # perhaps while the model loaded
                raise UnghostError(_STOPPED)
            view = self._views.get(seen, partial(explainer.view, image, split=split))
            is_own = request.answer is None
            own = self._answers.get((seen, asked), partial(view.answer, *asked)) if is_own else None
            return view.explain(request, own)

        with self._lock:
            return self._judged.get((seen, repr(request)), partial(with_notes, judge))

    def stop(self) -> None:
        """End the answer that is under way, which could take minutes, and begin no other."""
        self._is_stopped = True
        if self._explainer:
            with self._explainer.adapter.halted(_STOPPED), self._lock:
                pass  # the lock is free once the answer has given up


def _check_size(request: Request) -> None:
    check_limits(tuple(request.phrases or ()), "phrases", MOST_PHRASES, "chat")
    for what, size, most in (
        ("The question has {:,} characters", len(request.question), LONGEST_QUESTION),
        ("The answer has {:,} characters", len(request.answer or ""), LONGEST_ANSWER),
        ("max_tokens is {:,}", request.max_tokens, MOST_TOKENS),
    ):
        if size > most:
            raise UnghostError(
                f"{what.format(size)}, and the page takes {most:,}: cut it, or use unghost chat."
            )
