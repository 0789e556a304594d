"""A run's stored maps as results again, and as files for other tools. No model is needed."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc
import torch
from PIL import Image
from tqdm.auto import tqdm

from unghost._utils.claims import require_writable
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import Location
from unghost.attribution.coco_results import CocoResults
from unghost.attribution.explanation import Explanation
from unghost.attribution.plan import Scores, as_prompts
from unghost.attribution.segmentation import Segmentation
from unghost.attribution.settings import OSP, Settings
from unghost.data.datasets import Skipped
from unghost.data.labels import prompt_text

if TYPE_CHECKING:
    from unghost.runs.folder import Run

Row = dict[str, Any]
_LEAST_LEAD = 1e-6


def export(
    run: "Run",
    folder: Location,
    *,
    prompts: str | Sequence[str] | None,
    annotations: Location | None,
    categories: Mapping[str, str] | None,
    segment: bool,
    kept_only: bool,
    pictures: Mapping[str, bool],
) -> dict[str, Any]:
    """`Run.export`. `pictures` are the options of `save`."""
    stored = _Stored(run, None if prompts is None else as_prompts(prompts), segment)
    coco = CocoResults(annotations, categories=categories)
    coco.check_prompts(stored.prompts, stored.within)
    if not (segment or kept_only):
        stored.require_maps()
    if remaining := run.summary["remaining"]:
        message = f"The run is not finished: {remaining:,} of its images are not exported."
        warnings.warn(message, UnghostWarning, stacklevel=3)
    if annotations is None and run.manifest.get("classes"):
        message = (
            "Ids are numbered from 1: for those of the dataset's COCO file, pass --annotations."
        )
        warnings.warn(message, UnghostWarning, stacklevel=3)
    require_writable(folder)
    failed: list[Skipped] = []
    total = run.summary["images"]
    for name, rows in tqdm(stored.rows(), "Exporting", total, unit="image", disable=None):
        try:
            coco.check_image(name, photo := run.image(name))
        except UnghostError as error:
            failed.append(Skipped(name, str(error)))
            continue
        if result := stored.result(photo, rows):
            coco.add(result, name)
            if result.prompts and any(pictures.values()):
                result.save(folder, name=name, **pictures)
    if failed and not coco.image_ids:
        raise UnghostError(f"No image could be exported. {failed[0].reason}")
    if failed:
        message = f"{len(failed):,} of {total:,} images are not exported. {failed[0].reason}"
        warnings.warn(message, UnghostWarning, stacklevel=3)
    return {
        "images": len(coco.image_ids),
        "failed": [vars(each) for each in failed],
        "files": coco.save(folder),
    }


class _Stored:
    def __init__(self, run: "Run", chosen: list[str] | None, segment: bool) -> None:
        self._run, self._manifest, self._segment = run, run.manifest, segment
        if segment and not self._manifest["segment"]:
            raise UnghostError("The run stored no label maps: leave out --segment.")
        self.within = self._manifest["within"] if segment else None
        asked: dict[str, None] = {}
        for batch in run.dataset.to_batches(columns=["prompt"]):
            asked |= dict.fromkeys(batch["prompt"].unique().to_pylist())
        names = {prompt: self._name(prompt) for prompt in asked}
        if self.within:
            names.pop(self._manifest["prompts"][-1], None)  # the whole wins no cell
        if strange := [prompt for prompt in chosen or () if prompt not in names.values()]:
            some = ", ".join(f"{name!r:.40}" for name in list(names.values())[:8])
            raise UnghostError(f"The run has no prompt {strange[0]!r:.60}: it has {some}.")
        self._names = {p: name for p, name in names.items() if chosen is None or name in chosen}
        self.prompts = list(self._names.values())

    def _name(self, prompt: str) -> str:
        """A part's row is for "cat head"."""
        return prompt.removeprefix(f"{prompt_text(self.within)} ") if self.within else prompt

    def require_maps(self) -> None:
        """Those with nothing above the threshold are not needed: their masks are empty."""
        lit = (pc.field("area") > 0) & pc.field("prompt").isin(list(self._names))
        if lost := self._run.dataset.count_rows(filter=lit & pc.field("map").is_null()):
            other = "--segment for its label maps, " * self._manifest["segment"]
            raise UnghostError(
                f"The run kept {self._manifest['keep_maps']} maps an image, so {lost:,} masks are "
                f"not stored: pass {other}--kept-only to do without them, or run it again without "
                "--keep-maps."
            )

    def rows(self) -> Iterator[tuple[str, list[Row]]]:
        batches = (
            batch for file in self._run.dataset.get_fragments() for batch in file.to_batches()
        )
        rows = (row for batch in batches for row in batch.to_pylist())
        return ((name, list(own)) for name, own in groupby(rows, lambda row: row["image"]))

    def result(self, photo: Image.Image, rows: list[Row]) -> Explanation | Segmentation | None:
        """None for an image that was asked none of the prompts."""
        if not (places := [i for i, row in enumerate(rows) if row["prompt"] in self._names]):
            return None
        rows = [rows[place] for place in places]
        if self._segment:
            return self._segmentation(photo, rows, places)
        return self._explanation(photo, [row for row in rows if row["map"] is not None])

    def _explanation(self, photo: Image.Image, rows: list[Row]) -> Explanation:
        described = self._manifest["settings"]
        options = {name: described[name] for name in ("method", "scale", "threshold")}
        settings = Settings(**options, osp=OSP() if described["osp"] else None)
        maps = [self._run.map(row["image"], row["prompt"]) for row in rows]
        grids = torch.from_numpy(np.stack(maps) if maps else np.zeros((0, 1, 1), np.float32))
        words, scores = [row.get("rival") or "" for row in rows], None
        if described["presence"] is not None:
            presence, similarity = _column(rows, "presence"), _column(rows, "similarity")
            rivals = torch.tensor([i if word else -1 for i, word in enumerate(words)], device="cpu")
            scores = Scores(presence, presence, similarity, rivals)
        prompts, model = [row["prompt"] for row in rows], self._manifest["model"]["name"]
        texts = self._texts(rows)
        return Explanation(
            photo, prompts, texts, grids, model, settings, None, scores, described, words
        )

    def _segmentation(self, photo: Image.Image, rows: list[Row], places: list[int]) -> Segmentation:
        """Only the winners are stored, so a prompt leads by its presence wherever it won."""
        labels, presence = self._run.label_map(rows[0]["image"]).labels, _column(rows, "presence")
        signs = torch.from_numpy(np.where(labels == np.array(places)[:, None, None], 1, -1))
        return Segmentation(
            photo,
            [self._names[row["prompt"]] for row in rows],
            self._texts(rows),
            signs * presence.clamp_min(_LEAST_LEAD)[:, None, None],
            presence,
            [row["rival"] for row in rows],
            self.within,
            self._manifest["model"]["name"],
            self._manifest["settings"],
        )

    def _texts(self, rows: list[Row]) -> list[str]:
        texts = self._manifest.get("texts", {})
        return [texts.get(row["prompt"], row["prompt"]) for row in rows]


def _column(rows: list[Row], name: str) -> torch.Tensor:
    return torch.from_numpy(np.array([row[name] for row in rows], np.float32))
