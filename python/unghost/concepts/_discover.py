"""From unlabelled images to concept dictionaries."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Unpack

import torch

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.concepts._asking import Asker, Query
from unghost.concepts._bags import BagPlan, fill, plan_bags
from unghost.concepts._cgdl import fit_cgdl
from unghost.concepts._cox_lmm import fit_cox_lmm
from unghost.concepts._crops import Crop, Cropper
from unghost.concepts._dictionary import ConceptDictionary
from unghost.concepts._errands import Spreading
from unghost.concepts._fit import Fit
from unghost.concepts._grounding import ground
from unghost.concepts._model import DEFAULT_MODEL, Loader, ModelLike
from unghost.concepts._names import vocabulary
from unghost.concepts._photos import ImagesLike, Photo, Source, shuffled, sources, survey
from unghost.concepts._settings import Options, Settings
from unghost.concepts.work import open_work
from unghost.models.auxiliary.sam import Segmenter, load_segmenter


def discover(
    images: ImagesLike,
    model: ModelLike = DEFAULT_MODEL,
    *,
    work: str | os.PathLike[str] | None = None,
    batch_size: int = 8,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
    ray: bool | str = False,
    workers: int | None = None,
    **options: Unpack[Options],
) -> ConceptDictionary:
    """Find a vector, with its crops and words, for each concept that the model sees in the images.

    Args:
        images: A folder, or a list of images or paths.
        model: A Hugging Face name, a folder, or a loaded (model, processor) pair.
        work: A folder for each stage's results. With it, a killed job resumes.
        batch_size: Images or crops at a time.
        device, dtype, allow_pickle: How to load the model. By default, bfloat16 on CUDA.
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
        l1: The penalty on codes, as a share of the residuals' mean norm.
        seed: For the order of the images, the backgrounds and the decomposers.
    """
    settings, loader = Settings.of(options), Loader(device, dtype, allow_pickle)
    batch_size = checks.whole_number(batch_size, "batch_size")
    loader.check()
    cluster.check(ray, workers)
    (found,) = discover_variants(
        sources(images), [settings], model, loader, work, batch_size, Spreading(ray, workers)
    )
    if isinstance(found, UnghostError):
        raise found
    return found


def discover_variants(
    listed: Sequence[Source],
    variants: Sequence[Settings],
    model: ModelLike,
    loader: Loader,
    folder: str | os.PathLike[str] | None,
    batch_size: int,
    spreading: Spreading,
) -> list[ConceptDictionary | UnghostError]:
    """Variants differ in pipeline, decomposer and prompt only, and share the forward passes."""
    first = variants[0]
    prompts = list(dict.fromkeys(each.prompt for each in variants if each.pipeline == "cgdl"))
    with open_work(folder) as work:
        photos, skipped = survey(listed, work)
        photos = shuffled(photos, first.seed)
        if skipped:
            message = f"Skipped {len(skipped)} of {len(listed)} images. {skipped[0].item}: "
            warnings.warn(message + skipped[0].reason, UnghostWarning, stacklevel=3)
        cropper = Cropper(first, work, _segmenter(first, loader) if prompts else None)
        lvlm = loader(model)
        with spreading.runner(lvlm, model, loader) as run:
            asker = Asker(lvlm, work, batch_size, run)
            captions = any(each.pipeline == "cox-lmm" for each in variants)
            asker.describe(photos, names=first.concepts is None, captions=captions)
            members = _members(photos, first, asker)
            plans: dict[str, BagPlan] = {}
            if prompts:
                crops, plans = plan_bags(photos, members, cropper, first.max_crops)
                asker.question(_queries(crops, plans, prompts), cropper)

        results: list[ConceptDictionary | UnghostError] = []
        for settings in variants:
            if settings.pipeline == "cgdl":
                bags = (fill(name, plan, settings.prompt, asker) for name, plan in plans.items())
                fit = fit_cgdl(bags, settings, asker.model.device)
            else:
                fit = fit_cox_lmm(photos, list(members), asker, settings)
            if not fit.found:
                results.append(UnghostError(f"No concept was found. {_first_missing(fit)}"))
                continue
            if fit.missing:
                message = f"{len(fit.missing)} of {len(members)} concepts got no vector. "
                warnings.warn(message + _first_missing(fit), UnghostWarning, stacklevel=3)
            named_in = members if first.concepts is None else None
            stored = ground(fit, settings, asker.model, cropper, photos, skipped, named_in)
            results.append(ConceptDictionary(stored, loader, asker.model))
        return results


def _segmenter(settings: Settings, loader: Loader) -> Segmenter | None:
    if settings.crops != "sam":
        return None
    name = [settings.sam] if settings.sam else []
    return load_segmenter(*name, device=loader.device, allow_pickle=loader.allow_pickle)


def _members(
    photos: Sequence[Photo], settings: Settings, asker: Asker
) -> Mapping[str, Collection[int]]:
    """The photos whose crops join each concept's bag."""
    if settings.concepts is not None:
        return dict.fromkeys(settings.concepts, range(len(photos)))
    if members := vocabulary([asker.names(photo) for photo in photos], settings.max_concepts):
        return members
    raise UnghostError(f"{asker.model.name} named nothing in these images: give the concepts.")


def _queries(
    crops: Sequence[Crop], plans: Mapping[str, BagPlan], prompts: Sequence[str]
) -> dict[Crop, list[Query]]:
    queries: dict[Crop, list[Query]] = {crop: [] for crop in crops}
    for concept, plan in plans.items():
        asked = [(prompt, concept) for prompt in prompts]
        for crop in plan.own + plan.spare:
            queries[crop] += asked
    return queries


def _first_missing(fit: Fit) -> str:
    return next((f"{name!r}: {why}" for name, why in fit.missing.items()), "Lower l1.")
