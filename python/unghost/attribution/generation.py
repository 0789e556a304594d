"""Maps of a prompt's words, taken while Stable Diffusion generates from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost.models.diffusion.loading import wrap_pipeline
from unghost.models.diffusion.prompts import KeyProjection, words_of
from unghost.models.diffusion.tracing import Recording, Watcher


class GenerationTrace:
    """What `trace_generation` saw. An `index` counts images, in the order they were made."""

    def __init__(self, recordings: list[Recording]) -> None:
        self._recordings = recordings

    @property
    def prompts(self) -> list[str]:
        """The prompt of each image."""
        return [prompt for recording in self._recordings for prompt in recording.prompts]

    def words(self, index: int = 0) -> list[str]:
        """The prompt's distinct words in lower case, up to the end of the text window."""
        recording, image = self._find(index)
        text, places = recording.text, words_of(recording.prompts[image])
        return list(dict.fromkeys(p.word.lower() for p in places if text.fits(text.span(p))))

    def heat(self, word: str, index: int = 0) -> Tensor:
        """A word's or phrase's mean attention over all steps: float32 [latent height, width]."""
        recording, image = self._find(index)
        return recording.heat(_checked_word(word), image)

    def _find(self, index: int) -> tuple[Recording, int]:
        images = [(each, i) for each in self._recordings for i in range(len(each.prompts))]
        if not images:
            raise UnghostError("Nothing was traced: call the pipeline inside the `with` block.")
        if checks.whole_number(index, "index", 0) >= len(images):
            raise UnghostError(f"There is no image {index}: use 0 to {len(images) - 1}.")
        return images[index]


@contextmanager
def trace_generation(
    pipeline: Any,
    *,
    distractors: Mapping[str, Sequence[str]] | None = None,
    beta: float = 1.0,
    max_atoms: int = 8,
    max_cosine: float | None = None,
    steer: bool = False,
) -> Iterator[GenerationTrace]:
    """Record where each word of the prompt attends, in the pipeline calls made inside the block.

    Args:
        pipeline: A diffusers pipeline of Stable Diffusion 1.x, 2 or SDXL. It is left unchanged.
        distractors: For a word or phrase of the prompt, the words to project out of its keys.
        beta: How much of the projection to subtract.
        max_atoms: The most distractors to take out of one key.
        max_cosine: For each key, drop the distractors whose |cosine| with it is at least this.
        steer: Let the projected keys change the image too. Otherwise they change only the maps,
            and the image is bit for bit that of an untraced call.
    """
    projection = KeyProjection(
        "omp",
        checks.fraction(beta, "beta"),
        checks.whole_number(max_atoms, "max_atoms", 0),
        None if max_cosine is None else checks.fraction(max_cosine, "max_cosine"),
    )
    lists = _checked_distractors({} if distractors is None else distractors)
    checks.flag(steer, "steer")
    if steer and not any(lists.values()):
        raise UnghostError("steer=True has nothing to project out: pass distractors too.")
    watcher = Watcher(wrap_pipeline(pipeline), lists, projection)
    with watcher.attached(steer):
        yield GenerationTrace(watcher.recordings)


def _checked_word(word: object) -> str:
    if not isinstance(word, str) or not word.strip():
        raise UnghostError(f"Expected a word or phrase, not {word!r}.")
    return word.strip()


def _checked_distractors(distractors: object) -> dict[str, list[str]]:
    if not isinstance(distractors, Mapping) or not all(
        isinstance(others, Iterable) and not isinstance(others, str)
        for others in distractors.values()
    ):
        raise UnghostError('distractors must map words to lists, such as {"cat": ["dog", "fox"]}.')
    lists = {_checked_word(w): list(map(_checked_word, each)) for w, each in distractors.items()}
    for word, others in lists.items():
        if word.lower() in map(str.lower, others):
            raise UnghostError(f"{word!r} is its own distractor, which would erase it: remove it.")
    return lists
