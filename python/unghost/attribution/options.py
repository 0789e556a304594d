"""From a call's keyword arguments to its settings."""

from dataclasses import replace
from typing import Any, TypedDict

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost.attribution.presets import PresetLike, open_preset
from unghost.attribution.settings import OSP, Settings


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
    base = preset.settings_for(given.pop("method", None), family)
    if isinstance(osp := given.get("osp"), bool | OSP):
        chosen = OSP() if isinstance(osp, bool) else osp
        given["osp"] = chosen._over(base.osp or OSP()) if osp else None
    settings = replace(base, **given)
    if preset.needs_dictionary and settings.osp and settings.osp.dictionary is None:
        raise UnghostError(
            f"This preset was tuned with {preset.needs_dictionary}: give that as the dictionary."
        )
    return settings
