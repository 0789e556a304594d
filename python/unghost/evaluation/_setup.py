"""What evaluate, tune and the leakage study all do before they look at an image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost.attribution.explainer import Explainer
from unghost.attribution.methods import SCALINGS
from unghost.attribution.options import Options
from unghost.attribution.presets import open_preset
from unghost.attribution.settings import Settings
from unghost.data.datasets import Dataset


def settings_per_method(
    explainer: Explainer, dataset: Dataset, methods: str | Sequence[str] | None, options: Options
) -> list[Settings]:
    """A dataset that has a dictionary of its own supplies it, unless the user has."""
    if methods is not None and options.get("method") is not None:
        raise UnghostError("Give method or methods, not both.")
    chosen: Sequence[str | None] = [options.get("method")]
    if methods is not None:
        chosen = checks.some_of(methods, SCALINGS, "method")
    every = [explainer._settings(options | {"method": method}) for method in chosen]
    return [
        replace(each, osp=replace(each.osp, dictionary=dataset.distractors))
        if each.osp and each.osp.dictionary is None and any((dataset.distractors or {}).values())
        else each
        for each in every
    ]


def require_scaled_maps(options: Options) -> None:
    preset = open_preset(options.get("preset") or "default")
    if (options.get("scale") or preset.settings.scale) == "raw":
        raise UnghostError("The metrics need maps in 0..1: use scale minmax or calibrated.")


def tuned_on(options: Options) -> Mapping[str, str]:
    """The digests of the images that the preset was tuned on, which no report may include."""
    return open_preset(options.get("preset") or "default").tuned_images
