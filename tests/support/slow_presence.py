"""DenseCAM's cells and presence, in float64 and one place, word and rival at a time.

They share constants with the package, and its lexicon's verdicts on words, but no arithmetic.
"""

import math
from itertools import product

import numpy as np
import torch
from scipy.special import expit, logsumexp, softmax

from support.slow_methods import Slow, mosaic
from support.tiny_models import photo, pixels
from unghost.attribution import cells, presence, rivals
from unghost.dictionary import default_vocabulary
from unghost.dictionary.relatives import SMALL_GROUP, Role, relatives
from unghost.models.vit.trace import REGION_LAYERS

CELL = 8  # pixels, of a patch and of a cell of the merged map


def unit(vector):
    return vector / np.linalg.norm(vector)


def gaussian(first, second, sigma):
    return math.exp(-(math.dist(first, second) ** 2) / (2 * sigma**2))


def places(grid):
    return list(product(*map(range, grid)))


def mean_around(centre, vectors, grid, sigma):
    return np.average(vectors, 0, [gaussian(centre, at, sigma) for at in places(grid)])


def nearly_max(values):
    return logsumexp(presence._NEARLY_MAX * values) / presence._NEARLY_MAX


class Scene:
    """A photo as a model sees it. Embeddings are listed row by row."""

    def __init__(self, case, layout, vocabulary):
        self.grid, tiles, tops, lefts, self.shape = layout
        height, width = size = self.grid[0] * CELL, self.grid[1] * CELL
        self.image = photo(width=self.shape[1] * CELL, height=self.shape[0] * CELL)
        self.options, self.vocabulary = {"size": size, "tiles": tiles}, vocabulary
        self._corners = list(product(tops, lefts))
        boxes = [
            (x * CELL, y * CELL, x * CELL + width, y * CELL + height) for y, x in self._corners
        ]
        crops = [self.image, *map(self.image.crop, boxes)]
        self._slow = [Slow(case.model, pixels(case.explainer, c, size), self.grid) for c in crops]

    def cells(self, layers):
        merged = self._merged([self._cells(view, layers) for view in self._slow], self.grid)
        at, mean = places(self.shape), merged.mean(0)
        weights = [[gaussian(here, there, cells.MERGED_SIGMA) for there in at] for here in at]
        full = max(map(sum, weights))  # what a cell lacks of the middle one's goes to the mean
        return np.array([(row @ merged + (full - sum(row)) * mean) / full for row in weights])

    def regions(self):
        grid = (self.grid[0] + 1) // 2, (self.grid[1] + 1) // 2
        return self._scaled(self._merged([self._regions(view, grid) for view in self._slow], grid))

    def views(self):
        return self._scaled([view.embedding.detach().numpy() for view in self._slow])

    def _scaled(self, embeddings):
        return np.array([each / np.std(self.vocabulary @ each) for each in embeddings])

    def _cells(self, view, layers):
        inputs, at = view.dense_inputs(layers), places(self.grid)
        own = self._scaled(view.read_alone(inputs))
        smoothed = [mean_around(here, own, self.grid, cells.VIEW_SIGMA) for here in at]
        directions = [unit(each) for each in inputs]
        looks = [unit(each - np.mean(directions, 0)) for each in directions]
        means = []
        for here, look in zip(at, looks, strict=True):
            weights = [
                gaussian(here, there, cells.AFFINITY_SIGMA)
                * math.exp(look @ other / cells.AFFINITY_TEMPERATURE)
                for there, other in zip(at, looks, strict=True)
            ]
            means.append(np.average(smoothed, 0, weights))
        return np.array(means)

    def _regions(self, view, grid):
        centres = [(np.add(at, 0.5) * self.grid / grid) - 0.5 for at in places(grid)]
        total = 0
        for inputs in map(view.dense_inputs, {1, REGION_LAYERS}):
            pooled = [mean_around(at, inputs, self.grid, cells.REGION_SIGMA) for at in centres]
            total += self._scaled(view.read_alone(np.array(pooled)))
        return total

    def _merged(self, views, grid):
        if not self._corners:
            return views[0]
        channels = []
        for whole, *tiles in torch.tensor(np.array(views)).permute(2, 0, 1).unflatten(2, grid):
            placed = dict(zip(self._corners, tiles, strict=True))
            channels.append(mosaic(whole, placed, self.grid, self.shape).flatten().numpy())
        return np.stack(channels, 1)


class Prompt:
    """`embed` gives the unit embeddings of a tuple of words."""

    def __init__(self, text, embed):
        names = default_vocabulary()
        self.vocabulary, (self.target,) = embed(names), embed((text,))
        self._mean, cosines = self.vocabulary.mean(0), self.vocabulary @ self.target
        kin = relatives(text, names[cosines.argmax()])
        nearest = sorted(kin.akin, key=lambda i: -cosines[i])[: rivals.FROM_VOCABULARY]
        groups = {names[i]: kin.groups[i] for i in nearest} | kin.neighbours
        self.roles, self.rivals = kin.roles, {}
        usual = math.sqrt(2 * self.vocabulary.var(0).sum())  # the root mean square of distances
        vectors = embed(tuple(groups)) if groups else []
        for (word, size), vector in zip(groups.items(), vectors, strict=True):
            distance = max(math.dist(vector, self.target) / usual, rivals._NEAREST_DISTANCE)
            breadth = math.sqrt(np.clip(size, SMALL_GROUP, rivals.LARGE_GROUP) / SMALL_GROUP)
            usage = rivals.USAGE_FACTORS[kin.usage] if word in kin.neighbours else 1
            self.rivals[word] = vector, rivals.TOLERANCE * breadth * usage * distance

    def score_and_standing(self, place, maximum=nearly_max):
        z = (self.vocabulary - self._mean) @ place
        kinds, bodies = z[self.roles == Role.KIND], z[self.roles == Role.BODY]
        score = max((self.target - self._mean) @ place, maximum(kinds) if len(kinds) else -np.inf)
        others = np.where(self.roles == Role.UNRELATED, z, 0)
        crowd = math.log(np.exp(presence.CROWD_SHARPNESS * others).mean())
        body = np.clip(maximum(bodies) - presence.BODY_FROM, 0, 1) if len(bodies) else 0
        return score, score - presence.CROWD_WEIGHT * crowd / presence.CROWD_SHARPNESS + body

    def judged(self, regions, views):
        """The evidence, and the rival that is named."""
        by_region, own_in_regions, in_regions = self._contest(regions)
        by_view, own_in_views, in_views = self._contest(views)
        by_view -= presence.VIEW_HANDICAP
        subject = expit(presence._SUBJECT_SLOPE * (by_view - by_region))
        evidence = margin = max(by_region, by_view) - presence.CUT
        own, ranks = max(own_in_regions, own_in_views), {}
        for word, (_, tolerance) in self.rivals.items():
            near, far = in_regions[word], in_views[word]
            both = min((near + far) / 2, near + presence.VIEW_SAY)
            lead = subject * far + (1 - subject) * both
            evidence = min(evidence, presence._VETO_SLOPE * (tolerance - lead))
            is_there = own >= presence._GHOST and own + lead >= presence._THERE
            if lead > 0 and (margin > 0 or is_there):
                ranks[word] = lead + presence._PLAIN * (word in default_vocabulary())
        return evidence, max(ranks, key=ranks.get) if ranks and evidence < 0 else None

    def _contest(self, embeddings):
        """The best standing; and, around it, the prompt's score and each rival's lead."""
        scores, standings = np.transpose([self.score_and_standing(each) for each in embeddings])
        focus = softmax(presence._FOCUS * standings)
        leads = {
            word: np.average(embeddings @ (vector - self._mean) - scores, weights=focus)
            for word, (vector, _) in self.rivals.items()
        }
        return standings.max(), np.average(scores, weights=focus), leads
