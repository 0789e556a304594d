"""What a chat model is judged on in a labelled photo: forced names, and its own caption."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from unghost._utils.errors import UnghostError
from unghost.chat.phrases import Mention, mention_of, with_article
from unghost.data.datasets import Sample
from unghost.data.labels import prompt_text
from unghost.evaluation.chat_result import among
from unghost.evaluation.class_mentions import ClassMentions
from unghost.evaluation.protocols import DatasetLike, Visit, Walk


@dataclass(frozen=True)
class Claim:
    """Words that say that a class is in a photo."""

    name: str
    present: bool
    answer: str
    phrase: Mention  # as users get it: "large brown dog"
    bare: Mention  # the name alone: "dog"
    near: bool | None = None  # for a forced absent name: whether its supercategory is present


class ChatWalk(Walk):
    """Every readable photo is used, since any can be captioned."""

    visits_unpaired = True

    def __init__(
        self,
        dataset: DatasetLike,
        photos: Iterable[str] | None,
        coverage: tuple[float, float],
        limit: int | None,
        seed: int,
    ) -> None:
        super().__init__(dataset, "absent", coverage=coverage, limit=limit, seed=seed)
        self._ids = self.order() if photos is None else among(photos, self.dataset.ids)
        self._mentions = ClassMentions(self.classes)
        groups = self.dataset.supercategories
        # One supercategory for all classes, or one for each, says nothing of nearness.
        self._groups = groups if 1 < len(set(groups.values())) < len(groups) else {}

    @property
    def most(self) -> int:
        return min(super().most, len(self._ids))

    def samples(self) -> Iterator[Visit[Sample]]:
        """For `tally`. They stop at the limit, so that a batch holds no photo beyond it."""
        left = self.most
        for image_id in self._ids:
            visit = self.visit(image_id, lambda sample, _: sample)
            yield replace(visit, outcome="used") if visit.result else visit
            if not (left := left - bool(visit.result)):
                break

    def no_pair(self) -> UnghostError:
        first = f" The first problem: {self.skipped[0].reason}" if self.skipped else ""
        return UnghostError(f"No image of {self.dataset.name} can be read.{first}")

    def forced(self, sample: Sample) -> Iterator[Claim]:
        """Each class within the coverage, and about as many absent ones."""
        present, absent = list(self.positives(sample)), self.absent(sample)
        yield from (_forced(name, True) for name in present)
        # Seeded by name, so that a draw does not depend on what else is evaluated.
        draws = random.Random(ascii((self.seed, sample.id, "forced")))
        if not self._groups:
            count = min(len(present), len(absent))
            yield from (_forced(name, False) for name in draws.sample(absent, count))
            return
        shown = {self._groups[name] for name in self.shown(sample) if name in self._groups}
        near = [name for name in absent if self._groups.get(name) in shown]
        far = [name for name in absent if self._groups.get(name) not in shown]
        # Far names are easier, so they never make up for a lack of near ones.
        count = min((len(present) + 1) // 2, len(near), len(far))
        for pool in (near, far):
            yield from (_forced(name, False, pool is near) for name in draws.sample(pool, count))

    def own(self, sample: Sample, question: str, caption: str) -> Iterator[Claim]:
        """The first mention of each class that is known to be present, at any size, or absent."""
        shown, absent = self.shown(sample), self.absent(sample)
        for name, phrase, bare in self._mentions.first(caption, question):
            if name in shown or name in absent:
                yield Claim(name, name in shown, caption, phrase, bare)


def _forced(name: str, present: bool, near: bool | None = None) -> Claim:
    text = prompt_text(name)
    answer = f"The image shows {with_article(text)}"
    mention = mention_of(f"{answer}.", len(answer) - len(text), len(answer))
    # Whatever the grammar makes of a class's name, all of it is the thing.
    mention = replace(mention, claim=text, subject=text)
    return Claim(name, present, f"{answer}.", mention, mention, near)
