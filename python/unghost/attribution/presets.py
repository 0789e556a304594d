"""From a call's keyword arguments to its settings, by way of named and stored defaults."""

import csv
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from importlib.resources import files
from typing import Any, TypedDict

from unghost._utils import checks
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.attribution.head_weights import HeadWeights
from unghost.attribution.methods import METHODS
from unghost.attribution.presence import DEFINITION
from unghost.attribution.settings import OSP, Settings
from unghost.data.files import describe
from unghost.data.text import parse_json, read_text, write_readable_json
from unghost.dictionary import Dictionary, from_json, to_json
from unghost.models.base import Capability

FORMAT, FORMAT_VERSION = "unghost-preset", 1
_FILE_KEYS = ("format", "checksum", "format_version", "settings", "tuned_model", "tuned_images")
_PAPER = Settings("legrad", scale="minmax", size=(224, 224), paper=True)
_PAPER_SIZES = {"imagenet-seg": (224, 224), "coco": (448, 448)}
_PAPER_DICTIONARIES = {
    "classes": "the dataset's class names",
    "wordnet": "a WordNet dictionary",
    "gemini": "the OSP authors' Gemini dictionary",
    "gpt-oss": "the OSP authors' GPT-OSS dictionary",
}


@dataclass(frozen=True)
class Preset:
    settings: Settings
    # (method, family) to its own settings. If there are any, other pairs are refused.
    rows: Mapping[tuple[str, str], Settings] = field(default_factory=dict)
    needs_dictionary: str | None = None
    # The model and the images, as digest: id, that `tune` chose the settings on.
    tuned_model: str | None = None
    tuned_images: Mapping[str, str] = field(default_factory=dict)

    def settings_for(self, method: str, family: str) -> Settings:
        if self.rows:
            if (method, family) not in self.rows:
                listed = ", ".join(m for m, f in self.rows if f == family)
                raise UnghostError(f"This preset has no values for {method}: use {listed}.")
            return self.rows[method, family]
        if method == self.settings.method:
            return self.settings
        # These were chosen for the preset's own method.
        changes: dict[str, Any] = dict.fromkeys(("tiles", "layers", "threshold", "head_weights"))
        if METHODS[method].needs is Capability.KEY_PROJECTION:
            changes |= {"size": None, "scale": "raw" if self.settings.scale == "raw" else "minmax"}
        return replace(self.settings, method=method, **changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        settings = self.settings.describe()
        if self.settings.osp is not None:
            words = self.settings.osp.distractors
            settings["osp"]["dictionary"] = (
                to_json(words) if isinstance(words, Dictionary) else words
            )
        if self.settings.head_weights:
            settings["head_weights"] = self.settings.head_weights.to_json()
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, "settings": settings}
        tuned = {"tuned_model": self.tuned_model, "tuned_images": dict(self.tuned_images)}
        write_readable_json(path, content | tuned)


PresetLike = str | os.PathLike[str] | Preset


def open_preset(preset: PresetLike) -> Preset:
    if isinstance(preset, Preset):
        return preset
    if isinstance(preset, str) and preset in _built_in():
        return _built_in()[preset]
    if not isinstance(preset, str | os.PathLike) or not os.path.exists(os.path.expanduser(preset)):
        raise UnghostError(
            f"There is no preset {str(preset)!r}: give a file that `unghost tune` wrote, or one "
            f"of {', '.join(_built_in())}."
        )
    content = parse_json(read_text(preset), describe(preset))
    try:
        return _parse(content)
    except UnghostError as error:
        raise UnghostError(f"In the preset {describe(preset)}: {error}") from error


def _parse(content: Any) -> Preset:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UnghostError(f'"format" is not "{FORMAT}"; write one with `unghost tune`.')
    version = checks.whole_number(content.get("format_version"), '"format_version"')
    if version != FORMAT_VERSION:
        raise UnghostError(f"format version {version} is unknown; upgrade unghost.")
    # A misspelt "tuned_images" would let the images that were tuned on into a report.
    for key in content:
        checks.one_of(key, _FILE_KEYS, "key")
    settings = _object(content.get("settings"), "settings", Settings, "presence")
    is_current = settings.pop("presence", None) == DEFINITION
    if settings.get("osp") is not None:
        osp = _object(settings["osp"], "osp", OSP)
        if isinstance(osp.get("dictionary"), dict):
            osp["dictionary"] = from_json(osp["dictionary"])
        elif not isinstance(osp.get("dictionary"), list | None):
            raise UnghostError('"dictionary" must hold the words themselves.')
        settings["osp"] = OSP(**osp)
    if settings.get("head_weights") is not None:
        settings["head_weights"] = HeadWeights.from_json(settings["head_weights"])
    model, images = content.get("tuned_model"), content.get("tuned_images", {})
    if not isinstance(model, str | None):
        raise UnghostError('"tuned_model" must be the name of a model, or null.')
    if not isinstance(images, dict) or not all(isinstance(id_, str) for id_ in images.values()):
        raise UnghostError('"tuned_images" must be an object of image ids; tune again.')
    read = Settings(**settings)
    if model and not is_current and (read.scale == "calibrated" or read.method == "densecam"):
        message = "The preset was tuned on another version's maps: tune again for its best values."
        warnings.warn(message, UnghostWarning, stacklevel=2)
    return Preset(read, tuned_model=model, tuned_images=images)


def _object(content: Any, name: str, kind: type, *more: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UnghostError(f'"{name}" must be an object.')
    for key in content:
        checks.one_of(key, [*(each.name for each in fields(kind)), *more], f"key of {name}")
    return dict(content)


@cache
def _built_in() -> dict[str, Preset]:
    presets = {"default": Preset(Settings()), "paper": Preset(_PAPER)}
    text = files("unghost.attribution").joinpath("paper_tables.csv").read_text(encoding="utf-8")
    table = list(csv.DictReader(line for line in text.splitlines() if not line.startswith("#")))
    for dataset, size in _PAPER_SIZES.items():
        for strategy, dictionary in _PAPER_DICTIONARIES.items():
            rows = {}
            for row in (row for row in table if row["dataset"] == dataset):
                threshold, atoms, cosine, *beta = map(float, row[strategy].split())
                osp, pixels = (
                    OSP(max_atoms=int(atoms), max_cosine=cosine),
                    size if not beta else None,
                )
                if beta:  # the authors' DAAM code does not apply the table's max_cosine
                    osp = replace(osp, max_cosine=None, beta=beta[0])
                rows[row["method"], row["family"]] = replace(
                    _PAPER, method=row["method"], size=pixels, threshold=threshold, osp=osp
                )
            presets[f"{dataset}-{strategy}"] = Preset(_PAPER, rows, dictionary)
    return presets


class Options(TypedDict, total=False):
    """The keyword arguments of `Explainer.explain`."""

    preset: PresetLike | None
    method: str | None
    osp: OSP | bool | None
    scale: str | None
    size: int | tuple[int, int] | None
    tiles: int | None
    layers: int | None
    template: str | None
    threshold: float | None


def resolve(options: Options, family: str) -> Settings:
    """The preset's settings for a model family, overridden by each option that is not `None`."""
    for name in options:
        checks.one_of(name, Options.__annotations__, "option")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    preset = open_preset(given.pop("preset", "default"))
    checks.one_of(method := given.pop("method", preset.settings.method), METHODS, "method")
    base = preset.settings_for(method, family)
    if isinstance(osp := given.get("osp"), bool | OSP):
        chosen = OSP() if isinstance(osp, bool) else osp
        given["osp"] = chosen.over(base.osp or OSP()) if osp else None
    settings = replace(base, **given)
    if preset.needs_dictionary and settings.osp and settings.osp.dictionary is None:
        raise UnghostError(
            f"This preset was tuned with {preset.needs_dictionary}: give that as the dictionary."
        )
    return settings
