"""A text space in which every text has its own axis, and images with chosen scores in it."""

import numpy as np
import torch
import torch.nn.functional as F

from unghost.attribution.osp import TextSpace
from unghost.attribution.queries import TextPlan
from unghost.attribution.settings import OSP, Settings
from unghost.attribution.views import WHOLE, Activations
from unghost.dictionary import default_vocabulary
from unghost.models.base import DenseFeatures

GRID, WIDTH = (8, 16), 896
LEFT, RIGHT, ALL = np.s_[:, :8], np.s_[:, 8:], np.s_[:, :]


class Planted(DenseFeatures):
    region_layers = 1

    def __init__(self, cells, views):
        super().__init__(GRID, cells.device)
        self._cells, self._views = cells, views

    def __len__(self):
        return len(self._cells)

    def __getitem__(self, views):
        return Planted(self._cells[views], self._views[views])

    def embedding(self):
        return F.normalize(self._views, dim=-1)

    def cells(self, layers):
        return self._cells

    def embed(self, cells):
        return cells.flatten(1, 2)


class World:
    """`alike` words lie a little nearer to each other. `model` only lends its shapes."""

    def __init__(self, model, alike=()):
        self._model, self._alike = model, alike
        self._axes = {word: i for i, word in enumerate(default_vocabulary())}
        self._space = TextSpace(self, "{}")

    def _axis(self, text):
        return self._axes.setdefault(text, len(self._axes))

    def kept(self, text):
        return None

    def __call__(self, texts, what=None):
        vectors = torch.zeros(len(texts), WIDTH)
        vectors[range(len(texts)), [self._axis(text) for text in texts]] = 1
        vectors[:, -1] = 0.1 * torch.tensor([text in self._alike for text in texts])
        return F.normalize(vectors, dim=-1)

    def _vector(self, scores):
        """The vocabulary's other words score 1 and -1 in turn, so scores are about standard."""
        vector = torch.zeros(WIDTH)
        vector[: len(default_vocabulary())] = 1 - 2 * (torch.arange(len(default_vocabulary())) % 2)
        for word, score in scores.items():
            vector[self._axis(word)] = score
        return vector

    def image(self, *things, view=None, blank=False, dtype=torch.float32):
        """Each thing is some cells, and words' scores there. The view's are the mean by default."""
        cells = self._vector({}).repeat(*GRID, 1)
        for where, scores in things:
            cells[where] = self._vector(scores)
        whole = cells.mean((0, 1)) if view is None else self._vector(view)
        return Activations(Planted(cells[None].to(dtype), whole[None].to(dtype)), (WHOLE,), [blank])

    def plan(self, prompts, distractors=None):
        osp = distractors and OSP(distractors)
        settings = Settings(osp=osp, size=self._model.input_size(GRID), tiles=1, template="{}")
        return TextPlan(self._model, self._space, prompts, settings, neighbours=True)

    def verdict(self, prompt, image, distractors=None):
        """Whether the prompt is seen, and the rival that is named."""
        plan = self.plan([prompt], distractors)
        scores = plan.apply(image).cpu().scores
        return bool(scores.presence >= 0.5), None if scores.rival < 0 else plan.words[scores.rival]
