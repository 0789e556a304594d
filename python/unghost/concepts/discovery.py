"""From unlabelled images to concept dictionaries."""

import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np
import torch

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.concepts.contrast import grey
from unghost.concepts.crops import (
    Crop,
    Cropper,
    Original,
    empty_backgrounds,
    shuffled,
    survey,
    whole,
)
from unghost.concepts.decomposers import DECOMPOSERS, Decomposer
from unghost.concepts.dictionary import ConceptDictionary, Stored
from unghost.concepts.metrics import overlap
from unghost.concepts.pipelines import (
    PIPELINES,
    BagPlan,
    Contrast,
    Fit,
    fill_bag,
    fit_cgdl,
    fit_cox_lmm,
    plan_bags,
)
from unghost.concepts.prompts import DEFAULT_PROMPT, GUIDED
from unghost.concepts.residuals import Asker, Guided, task_runner
from unghost.concepts.words import grounded_words, is_backdrop, vocabulary
from unghost.concepts.work import open_work
from unghost.data.sources import Images, ImagesLike, Skipped, open_images
from unghost.dictionary import as_words
from unghost.models.auxiliary.sam import Segmenter, load_segmenter
from unghost.models.lvlm import DEFAULT_MODEL, Loader, ModelLike

_COMPANIONS, _NEAREST = 40, 5


class SharedOptions(TypedDict, total=False):
    """What the variants of a comparison have in common."""

    concepts: Iterable[str] | None
    crops: str
    sam: str | None
    max_concepts: int
    max_crops: int
    crops_per_image: int | None
    contrast: bool
    l1: float
    seed: int


class DiscoveryOptions(SharedOptions, total=False):
    """The keyword arguments of `discover` that are stored with the dictionary."""

    pipeline: str
    decomposer: str
    prompt: str
    atoms: int | None


@dataclass(frozen=True)
class DiscoverySettings:
    """Everything, besides the model and the images, that decides a concept dictionary."""

    concepts: tuple[str, ...] | None = None
    pipeline: str = "cgdl"
    decomposer: str = "semi-nmf"
    prompt: str = DEFAULT_PROMPT
    crops: str = "grid"
    sam: str | None = None
    max_concepts: int = 100
    max_crops: int = 1600
    crops_per_image: int | None = None
    atoms: int | None = None
    contrast: bool = True
    l1: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        checks.one_of(self.pipeline, PIPELINES, "pipeline")
        checks.one_of(self.decomposer, DECOMPOSERS, "decomposer")
        checks.one_of(self.prompt, GUIDED, "prompt")
        checks.one_of(self.crops, ("grid", "sam"), "kind of crops")
        checks.flag(self.contrast, "contrast")
        if self.sam is not None and self.crops != "sam":
            raise UnghostError("A SAM model is only used with crops='sam': set that too.")
        if self.atoms is not None and self.pipeline == "cgdl":
            raise UnghostError("atoms is for the cox-lmm pipeline: CGDL has one per concept.")
        checked: dict[str, Any] = {
            "l1": checks.fraction(self.l1, "l1"),
            "seed": checks.whole_number(self.seed, "seed", 0),
            "sam": self.sam and str(self.sam),
        }
        for name in ("max_concepts", "max_crops", "crops_per_image", "atoms"):
            if getattr(self, name) is not None or name.startswith("max"):
                checked[name] = checks.whole_number(getattr(self, name), name)
        if self.concepts is not None:
            checked["concepts"] = _distinct(as_words(self.concepts, "concepts"))
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"concepts": self.concepts and list(self.concepts)}


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise UnghostError("The list of concepts is empty: give some, or let the model name them.")
    spellings: dict[str, str] = {}
    for name in names:
        if not any(map(str.isalnum, name)):
            raise UnghostError(f"The concept {name!r} has no letter or digit: give a name.")
        spellings.setdefault(name.casefold(), name)
    return tuple(spellings.values())


def discover(
    images: ImagesLike,
    model: ModelLike = DEFAULT_MODEL,
    *,
    image_root: str | os.PathLike[str] | None = None,
    work: str | os.PathLike[str] | None = None,
    batch_size: int = 8,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
    ray: bool | str = False,
    workers: int | None = None,
    **options: Unpack[DiscoveryOptions],
) -> ConceptDictionary:
    """Find a vector, with its crops and words, for each concept that the model sees in the images.

    Args:
        images: A folder, a glob, a manifest, a COCO file, tars, or a list of images or paths.
        model: A Hugging Face name, a folder, or a loaded (model, processor) pair.
        image_root: Where the paths in a manifest or a COCO file start.
        work: A folder for each stage's results. With it, a killed job resumes.
        batch_size: Images or crops at a time.
        device, dtype, allow_pickle: How to load the model. By default, half precision on CUDA.
        ray: Spread the model's work over Ray: True, or a cluster's address.
        workers: Ray's actors. By default one for each GPU, or else each node.
        concepts: The names to look for. By default, the model names what it sees.
        max_concepts: How many of the model's names to keep, the most frequent first.
        crops: "grid", or "sam" for regions on random backgrounds.
        sam: A SAM model's name or folder, or a segment-anything checkpoint.
        crops_per_image: At most. By default, 12 for the grid and 6 for SAM.
        max_crops: The most in one concept's bag.
        prompt: The guided prompt: "yes-no", or the paper's "P1" to "P4".
        pipeline: "cgdl", or the baseline "cox-lmm".
        decomposer: "semi-nmf", "sae" or "simple".
        atoms: The size of CoX-LMM's dictionary. By default, one atom for each word.
        contrast: Fit CGDL's vectors to what the crops show. Without it they are the paper's bases.
        l1: The penalty on codes, as a share of the residuals' mean norm.
        seed: For the order of the images, the backgrounds and the decomposers.
    """
    for name in options:
        checks.one_of(name, DiscoveryOptions.__annotations__, "option")
    settings = DiscoverySettings(**options)  # type: ignore[arg-type]
    loader = Loader(device, dtype, allow_pickle)
    batch_size = checks.whole_number(batch_size, "batch_size")
    loader.check()
    cluster.check(ray, workers)
    listed = open_images(images, image_root=image_root)
    (found,) = discover_variants(listed, [settings], model, loader, work, batch_size, ray, workers)
    if isinstance(found, UnghostError):
        raise found
    return found


def discover_variants(
    listed: Images,
    variants: Sequence[DiscoverySettings],
    model: ModelLike,
    loader: Loader,
    folder: str | os.PathLike[str] | None,
    batch_size: int,
    ray: cluster.RayLike = False,
    workers: int | None = None,
) -> list[ConceptDictionary | UnghostError]:
    """Variants differ in pipeline, decomposer and prompt only, and share the forward passes."""
    first = variants[0]
    prompts = list(dict.fromkeys(each.prompt for each in variants if each.pipeline == "cgdl"))
    with open_work(folder) as work:
        originals, skipped = survey(listed, work)
        originals = shuffled(originals, first.seed)
        if skipped:
            total = len(originals) + len(skipped)
            message = f"Skipped {len(skipped)} of {total} images. {skipped[0].item}: "
            warnings.warn(message + skipped[0].reason, UnghostWarning, stacklevel=3)
        segmenter = _segmenter(first, loader) if prompts else None
        # Whole images are what is attributed, so a contrast learns from them too.
        cropper = Cropper(work, segmenter, first.crops_per_image, first.seed, first.contrast)
        lvlm = loader(model)
        with task_runner(lvlm, ray, workers) as run:
            asker = Asker(lvlm, work, batch_size, run)
            captions = any(each.pipeline == "cox-lmm" for each in variants)
            asker.describe(originals, names=first.concepts is None, captions=captions)
            members = _members(originals, first, asker)
            artefacts: dict[str, str] = {}
            if segmenter and first.concepts is None:
                artefacts = _of_backgrounds(members, asker, cropper, first.seed)
            plans: dict[str, BagPlan] = {}
            contrast = None
            if prompts:
                real = {name: own for name, own in members.items() if name not in artefacts}
                crops, plans = plan_bags(originals, real, cropper, first.max_crops)
                queries, blank = _queries(crops, plans, prompts), whole("grey", grey())
                if first.contrast:
                    queries[blank] = []
                asker.question(queries, cropper, subjects=first.contrast)
                contrast = Contrast(asker, blank) if first.contrast else None

        results: list[ConceptDictionary | UnghostError] = []
        for settings in variants:
            decompose = Decomposer(settings.decomposer, settings.l1, settings.seed, lvlm.device)
            if settings.pipeline == "cgdl":
                bags = (fill_bag(c, plan, settings.prompt, asker) for c, plan in plans.items())
                fit = fit_cgdl(bags, decompose, contrast)
                fit.missing |= artefacts
            else:
                fit = fit_cox_lmm(
                    originals, list(members), asker, decompose, settings.max_crops, settings.atoms
                )
            if not fit.found:
                results.append(UnghostError(f"No concept was found. {_first_missing(fit)}"))
                continue
            if fit.missing:
                message = f"{len(fit.missing)} of {len(members)} concepts got no vector. "
                warnings.warn(message + _first_missing(fit), UnghostWarning, stacklevel=3)
            named_in = members if first.concepts is None else None
            stored = _ground(fit, settings, asker, cropper, originals, skipped, named_in)
            asker.check_model()
            results.append(ConceptDictionary(stored, loader, lvlm))
        return results


def _segmenter(settings: DiscoverySettings, loader: Loader) -> Segmenter | None:
    if settings.crops != "sam":
        return None
    name = [settings.sam] if settings.sam else []
    return load_segmenter(*name, device=loader.device, allow_pickle=loader.allow_pickle)


def _members(
    originals: Sequence[Original], settings: DiscoverySettings, asker: Asker
) -> Mapping[str, Collection[int]]:
    """The images whose crops join each concept's bag."""
    if settings.concepts is not None:
        return dict.fromkeys(settings.concepts, range(len(originals)))
    if members := vocabulary(
        [asker.names(original) for original in originals], settings.max_concepts
    ):
        return members
    raise UnghostError(f"{asker.model.name} named nothing in these images: give the concepts.")


def _of_backgrounds(
    names: Iterable[str], asker: Asker, cropper: Cropper, seed: int
) -> dict[str, str]:
    """The names that stand for what SAM's regions are put on, and so for nothing in the photos."""
    # To the paper's prompts, a small model says yes to any name.
    empty, queries = empty_backgrounds(seed), [(DEFAULT_PROMPT, name) for name in names]
    asker.question(dict.fromkeys(empty, queries), cropper)
    return {
        name: "It is in the artificial background of SAM's regions: use grid crops."
        for prompt, name in queries
        if is_backdrop(name)
        or 2 * sum(bool(asker.verdict(crop, (prompt, name))[0]) for crop in empty) > len(empty)
    }


def _queries(
    crops: Sequence[Crop], plans: Mapping[str, BagPlan], prompts: Sequence[str]
) -> dict[Crop, list[Guided]]:
    queries: dict[Crop, list[Guided]] = {crop: [] for crop in crops}
    for concept, plan in plans.items():
        asked = [(prompt, concept) for prompt in prompts]
        for crop in plan.own + plan.spare:
            queries[crop] += asked
    return queries


def _first_missing(fit: Fit) -> str:
    return next((f"{name!r}: {why}" for name, why in fit.missing.items()), "Lower l1.")


def _ground(
    fit: Fit,
    settings: DiscoverySettings,
    asker: Asker,
    cropper: Cropper,
    originals: Sequence[Original],
    skipped: Sequence[Skipped],
    named_in: Mapping[str, Collection[int]] | None,
) -> Stored:
    """Give the vectors what makes them readable: words, crops and neighbours.

    `named_in` holds the images in which the model named each concept, if it was asked to.
    """
    labels = [found.name for found in fit.found]
    names, vectors = _numbered(labels), torch.stack([found.vector for found in fit.found])
    scaled = vectors * torch.tensor([found.norm for found in fit.found])[:, None]
    words = grounded_words(asker.model, scaled, labels)

    numbers = {original: i for i, original in enumerate(originals)}
    seen = [named_in[f.name] if named_in else [numbers[p] for p in f.originals] for f in fit.found]
    together, cosines = _shared_counts(seen, len(originals)), (vectors @ vectors.T).numpy()
    shown = sorted(
        {crop for found in fit.found for crop, _ in found.crops},
        key=lambda crop: (numbers[crop.original], crop.digest),
    )
    thumbnail = {crop: i for i, crop in enumerate(shown)}
    concepts = [
        {
            "name": names[i],
            "label": found.name,
            "words": words[i],
            "positives": found.positives,
            "negatives": found.negatives,
            "crops": [
                {"image": c.original.name, "box": list(c.box), "activation": a}
                | {"thumbnail": thumbnail[c]}
                for c, a in found.crops
            ],
            "companions": [
                {"name": names[j], "images": int(together[i, j])}
                for j in _best_others(together[i], i, _COMPANIONS)
                if together[i, j]
            ],
            "nearest": [
                {"name": names[j], "cosine": float(cosines[i, j])}
                for j in _best_others(cosines[i], i, _NEAREST)
            ],
        }
        for i, found in enumerate(fit.found)
    ]
    content: dict[str, Any] = {
        "model": asker.model.name,
        "model_fingerprint": asker.identity.fingerprint,
        "model_behaviour": asker.identity.record(),
        "settings": settings.describe(),
        "images": len(originals),
        "skipped": [vars(each) for each in skipped],
        "missing": fit.missing,
        "notes": fit.notes,
        "metrics": {
            "sparsity": fit.zero_codes / fit.codes,
            "stability": fit.stability,
            "overlap": overlap(words),
            "without_words": [name for name, own in zip(names, words, strict=True) if not own],
        },
        "concepts": concepts,
    }
    thumbnails = [cropper.thumbnail(crop) for crop in shown]
    return Stored(
        content, vectors, thumbnails, frozenset(original.digest for original in originals)
    )


def _numbered(labels: Sequence[str]) -> list[str]:
    counts: Counter[str] = Counter()
    names = []
    for label in labels:
        counts[label] += 1
        names.append(label if counts[label] == 1 else f"{label} #{counts[label]}")
    return names


def _shared_counts(seen: Sequence[Collection[int]], originals: int) -> np.ndarray:
    from scipy import sparse

    starts = np.cumsum([0, *map(len, seen)])
    columns = [original for each in seen for original in each]
    table = sparse.csr_array((np.ones(len(columns)), columns, starts), (len(seen), originals))
    return (table @ table.T).toarray()


def _best_others(scores: np.ndarray, own: int, count: int) -> list[int]:
    return [j for j in np.argsort(-scores, kind="stable")[: count + 1] if j != own][:count]
