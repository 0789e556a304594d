"""A `Query` in a model's text space, where OSP and presence are defined.

Images and texts lie in two cones that are far apart (Liang et al., arXiv 2203.02053). An image's
embedding is thus near every place of every image, and says little until it has left its cone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.attribution.osp import SAME_TEXT_COSINE, TextSpace
from unghost.data.query import Query
from unghost.dictionary import default_vocabulary
from unghost.dictionary.relatives import Relatives, relatives

TEXT, IMAGE, DIRECTION = "text", "image", "direction"
WORD_SHARPNESS = 2.0  # of the softmax over an image's standard scores
HANDICAP = 0.6  # of evidence: what comes from images scores higher on any image than a word does
DETAIL_IN_CONTEST = 0.5  # enough to part two pictures of one kind, and not to find another kind
_TEXT_SHARE = 0.5  # of a word's usual cosine with the vocabulary's mean
_IMAGE_COSINE = 0.25  # with a grey picture
_GREY = Image.new("RGB", (224, 224), (128, 128, 128))
_NOTHING_LEFT = 1e-3


@dataclass(frozen=True)
class StandIn:
    taken_for: str  # TEXT, IMAGE or DIRECTION
    target: Tensor  # the unit vector as it was given, or as the model embeds the picture
    word: Tensor  # as a word would lie: what presence judges
    kin: Relatives
    # For what is no text: `query` is what OSP leaves, and `detail` what of it `word` lacks.
    query: Tensor | None = None
    detail: Tensor | None = None


class Translator:
    """For one plan: it holds an image's embedding, which follows the vision tower."""

    def __init__(self, space: TextSpace, embed: Callable[[Sequence[Image.Image]], Tensor]) -> None:
        self._space, self._embed = space, embed

    def __call__(self, query: Query) -> StandIn:
        space = self._space
        if query.vector is None:
            # One by one, so that no other picture of the call can change a digit.
            embeddings = torch.cat([self._embed([image]) for image in query.images])
            return self._image(F.normalize(embeddings.mean(0), dim=0))
        if len(query.vector) != (width := len(space.mean)):
            raise UnghostError(
                f"The vector of {query!r:.60} has {len(query.vector):,} values, and this model's "
                f"embeddings have {width:,}: give one that was made with this model."
            )
        target = torch.tensor(query.vector, device="cpu")
        as_text, as_image = target @ F.normalize(space.mean, dim=0), target @ self._grey
        if as_text >= max(_TEXT_SHARE * space.mean.norm(), as_image):
            return self._text(target)
        return self._image(target) if as_image >= _IMAGE_COSINE else self._direction(target)

    def _text(self, target: Tensor) -> StandIn:
        cosine, row = (self._space.vocabulary @ target).max(0)
        nearest = default_vocabulary()[int(row)]
        kin = relatives(nearest if cosine >= SAME_TEXT_COSINE else "", nearest)
        return StandIn(TEXT, target, target, kin)

    def _image(self, target: Tensor) -> StandIn:
        """The words that it matches say what kind of thing it is, and the rest which one."""
        space = self._space
        scores = space.centred @ target
        shares = (WORD_SHARPNESS * scores / scores.square().mean().sqrt()).softmax(0)
        words = F.normalize(shares @ space.centred, dim=0)
        rest = self._apart(target)
        # Where words do not vary, images differ in lighting and texture more than in content.
        detail = F.normalize(self._apart(space.spread @ rest), dim=0)
        detail *= rest.norm() > _NOTHING_LEFT
        query = F.normalize(words + detail, dim=0)
        kin = relatives("", default_vocabulary()[int(scores.argmax())])
        detail = DETAIL_IN_CONTEST * space.length * detail
        return StandIn(IMAGE, target, space.as_word(words), kin, query, detail)

    def _direction(self, target: Tensor) -> StandIn:
        """It may be no thing at all, such as "blurred", so no word is its look-alike."""
        query = F.normalize(self._apart(target), dim=0)
        kin = relatives("", default_vocabulary()[int((self._space.centred @ query).argmax())])
        word = self._space.as_word(query)
        return StandIn(DIRECTION, target, word, replace(kin, akin=kin.akin[:0]), query)

    def _apart(self, vector: Tensor) -> Tensor:
        """Less its part along the two cones' axes."""
        axes = torch.linalg.qr(torch.stack([self._space.mean, self._grey], 1)).Q
        return vector - axes @ (vector @ axes)

    @cached_property
    def _grey(self) -> Tensor:
        return self._embed([_GREY])[0]
