"""A study's page and its key. It follows Section 6.2 and Appendix F of the OSP paper."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import xxhash
from torch import Tensor

from unghost._utils import checks
from unghost._utils.claims import claim_folder
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost._utils.plotting import base64_text, render
from unghost._utils.storage import write_atomically, write_json
from unghost._utils.text import printable, printable_lines
from unghost.attribution.explainer import Explainer
from unghost.attribution.presets import Options
from unghost.attribution.settings import OSP
from unghost.data.labels import prompt_text
from unghost.evaluation.arms import settings_per_method, tuned_on
from unghost.evaluation.protocols import DatasetLike
from unghost.report.assembly import thumbnail
from unghost.study import answers, stimuli
from unghost.study.assignment import ARMS, Trial, assign, round_size, trial_count
from unghost.study.key import FILES, FORMAT, FORMAT_VERSION, KEY_FILE, PAGE_FILE, study_id
from unghost.study.stimuli import Photo, PhotoWalk

MOST_PHOTOS, MOST_PARTICIPANTS = 1000, 5000
_PHOTO_SIDE = 512
_SET_ASIDE = 2  # the attention check's photo, and the tutorial's
# A photo, a prompt, a method and an arm. The last two are `None` for a map drawn from the labels.
_Name = tuple[int, int, int | None, int | None]


@dataclass(frozen=True, eq=False, repr=False)
class UserStudy:
    html: str
    """The page, for the participants."""
    key: dict[str, Any]
    """What each of its maps is, for the researcher only."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write user-study.html and user-study-key.json. An earlier study is never replaced."""
        with claim_folder(folder, FILES, record=False) as path:
            write_atomically(path / PAGE_FILE, self.html.encode())
            write_json(path / KEY_FILE, self.key)

    def __repr__(self) -> str:
        return f"UserStudy({self.key['study']}, for {len(self.key['lists'])} participants)"


def build(
    explainer: Explainer,
    dataset: DatasetLike,
    *,
    methods: str | Sequence[str] | None = None,
    photos: int = 50,
    trials: int | None = None,
    participants: int = 200,
    minimal_dictionary: bool = False,
    note: str = "",
    coverage: tuple[float, float] = (0.02, 0.98),
    seed: int = 0,
    **options: Unpack[Options],
) -> UserStudy:
    """Make a page on which people say what a map shows, for each method with and without OSP.

    Images that the preset was tuned on are left out.

    Args:
        explainer: The model.
        dataset: As for `evaluate`.
        methods: By default, the preset's.
        photos: The most to draw. The tutorial and the attention check take two more.
        trials: How many maps a participant judges: a multiple of twice the methods, about 30.
        participants: How many numbers the page takes. It is rounded up to whole rounds.
        minimal_dictionary: As in the paper, a prompt's distractors are its photo's other two.
        note: Your own words to the participants, such as where to send their file.
        coverage: The least and the greatest share of a photo that each of its classes covers.
        seed: For the photos, the prompts and the assignment.
        **options: As for `Explainer.explain`, but `scale` is "minmax" unless you give it.
    """
    options = _for_both_arms(options, minimal_dictionary)
    trials = None if trials is None else checks.whole_number(trials, "trials")
    sizes = {"photos": (photos, MOST_PHOTOS), "participants": (participants, MOST_PARTICIPANTS)}
    for name, (value, most) in sizes.items():
        if checks.whole_number(value, name) > most:
            raise UnghostError(f"{name} is {value:,}, and the limit is {most:,}.")
    limit, leave_out = photos + _SET_ASIDE, tuned_on(options)
    walk = PhotoWalk(
        dataset, "absent", coverage=coverage, limit=limit, seed=seed, leave_out=leave_out
    )
    found = walk.photos()
    clearest = sorted(found, key=lambda photo: -min(photo.areas))[:_SET_ASIDE]
    judged = [photo for photo in found if photo not in clearest]
    trial_count(trials, len(judged), 1)  # before a model is loaded
    every = settings_per_method(explainer, walk.dataset, methods, options)
    trials = trial_count(trials, len(judged), len(every))

    grids: dict[_Name, Tensor] = {}
    pictures, check_model = [], explainer.adapter.guard()
    with progress("Maps", len(judged)) as advance:
        for number, photo in enumerate(judged):
            image = walk.dataset.load(photo.id).image
            plans = stimuli.plans_for(explainer, photo, every, minimal_dictionary)
            made = stimuli.model_maps(explainer, image, plans)
            grids |= {(number, *name): grid for name, grid in made.items()}
            pictures.append(thumbnail(image.copy(), _PHOTO_SIDE))
            check_model()
            advance(1)
    size = stimuli.common_grid(list(grids.values()))
    drawn, their_pictures = _from_labels(walk, clearest, len(judged))
    grids, pictures = grids | drawn, pictures + their_pictures

    # The page names neither the files nor the absent prompts, so the seed alone cannot replay this.
    rng = random.Random(ascii((seed, [(photo.id, photo.prompts) for photo in found])))
    names = rng.sample(list(grids), len(grids))
    numbers = {name: number for number, name in enumerate(names)}
    check, *lessons = (numbers[name] for name in drawn)
    assigned = assign(len(judged), len(every), trials, participants, rng)
    blobs = {
        "thumbnails": " ".join(encoded for _, encoded in pictures),
        "grids": " ".join(base64_text(stimuli.as_bytes(grids[name], size)) for name in names),
    }
    shown, titles = [*judged, *clearest], [settings.method for settings in every]
    design = {
        "model": explainer.adapter.name,
        **{name: value for name, value in walk.describe().items() if name != "negatives"},
        "methods": titles,
        "arms": [
            {"arm": arm, **plan.describe()}
            for pair in plans
            for arm, plan in zip(ARMS, pair, strict=True)
        ],
        "minimal_dictionary": minimal_dictionary,
        "trials": trials,
        "round": round_size(len(judged), len(every), trials),
        "photos": [
            {"image": photo.id, "prompts": list(map(str, photo.prompts))} for photo in shown
        ],
        "maps": [_described(name, titles) for name in names],
        "check": check,
        "lists": [_listed(own, n, numbers, check, rng) for n, own in enumerate(assigned)],
        "pictures": xxhash.xxh3_64_hexdigest("".join(blobs.values()).encode()),
    }
    key = {"format": FORMAT, "format_version": FORMAT_VERSION, "study": study_id(design), **design}
    content = {
        "file": {"format": answers.FORMAT, "format_version": answers.FORMAT_VERSION},
        "study": key["study"],
        "grid": size,
        "photos": [
            [*sides, [printable(prompt_text(name)) for name in photo.prompts[:2]]]
            for (sides, _), photo in zip(pictures, shown, strict=True)
        ],
        "maps": [name[:2] for name in names],
        "lessons": lessons,
        "lists": key["lists"],
    }
    template, note = Path(__file__).parent / "page.html.j2", printable_lines(note).strip()
    return UserStudy(render(template, content=content, note=note, **blobs), key)


def _for_both_arms(options: Options, minimal_dictionary: bool) -> Options:
    """Calibration would darken absent prompts in both arms, which is presence's doing."""
    osp = options.get("osp")
    if osp is False:
        raise UnghostError("A study compares maps with and without OSP: leave out osp.")
    if minimal_dictionary and isinstance(osp, OSP) and osp.dictionary is not None:
        raise UnghostError("Give distractors or the minimal dictionary, not both.")
    if options.get("threshold") is not None:
        raise UnghostError("A study shows maps, and cuts no masks: leave out threshold.")
    if options.get("scale") == "raw":
        raise UnghostError("Raw maps share no colour scale: use scale minmax or calibrated.")
    return options | {"osp": osp or True, "scale": options.get("scale") or "minmax"}


def _from_labels(
    walk: PhotoWalk, photos: Sequence[Photo], first: int
) -> tuple[dict[_Name, Tensor], list[tuple[tuple[int, int], str]]]:
    """The attention check's map, then the tutorial's two; and both photos' thumbnails."""
    samples = [walk.dataset.load(photo.id) for photo in photos]
    grids: dict[_Name, Tensor] = {}
    for number, (photo, sample) in enumerate(zip(photos, samples, strict=True), first):
        prompt = photo.areas.index(min(photo.areas))  # the larger one is often a backdrop
        grids[number, prompt, None, None] = stimuli.drawn_map(sample.masks[photo.prompts[prompt]])
    grids[first + 1, answers.NONE, None, None] = stimuli.stray_map(samples[1], photos[1])
    return grids, [thumbnail(sample.image.copy(), _PHOTO_SIDE) for sample in samples]


def _described(name: _Name, methods: Sequence[str]) -> dict[str, Any]:
    photo, prompt, method, arm = name
    return {
        "photo": photo,
        "prompt": prompt,
        "method": None if method is None else methods[method],
        "arm": None if arm is None else ARMS[arm],
    }


def _listed(
    trials: Sequence[Trial], place: int, numbers: dict[_Name, int], check: int, rng: random.Random
) -> list[int]:
    """Each is twice a map's number, and one more if the options are swapped."""
    listed = [2 * numbers[t.photo, t.prompt, t.method, t.arm] + t.swapped for t in trials]
    listed.insert(rng.randrange(1, len(listed)), 2 * check + place % 2)
    return listed
