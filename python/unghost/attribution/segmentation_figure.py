"""Draws a segmentation: its colours, the overlay, and a figure with a legend."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image, ImageColor, ImageDraw
from scipy import ndimage

from unghost._utils.plotting import png
from unghost._utils.text import printable, read_as
from unghost.attribution.captions import Bounds, Line, caption, listing, outline, overlap, type_size
from unghost.attribution.explanation import verdict
from unghost.attribution.lettering import Lettering
from unghost.attribution.regions import Region
from unghost.data.images import shrunk

if TYPE_CHECKING:
    from unghost.attribution.segmentation import Segmentation

MOST_NAMES = 16
# No grey, which is left for "none".
_COLOURS = (
    *("#ff8c1a", "#2f7ff0", "#2fbf4f", "#e62e3c", "#a45cf0", "#ffe119"),
    *("#22dde6", "#ff6ec7", "#9a5b24", "#b8f04a", "#0f8a80", "#2b2bb8"),
    *("#ffc9a3", "#8f1040", "#d8c2ff", "#7d8000"),
)
_GOLDEN = 0.618034
_OPACITY, _DIMMED = 0.5, 0.7
_MOST_KEYS = 4


def palette(result: "Segmentation") -> np.ndarray:
    """uint8 [1 + prompts, 3]: black for none, then a colour for each prompt.

    A few prompts keep their colours from photo to photo. Of many, the largest get the clearest.
    """
    count = len(result.prompts)
    steps = np.arange(count)
    hsv = np.stack([steps * _GOLDEN % 1, 0.85 - 0.2 * (steps % 3), 1 - 0.25 * (steps % 2)], 1)
    colours = (hsv_to_rgb(hsv) * 255).round().astype(np.uint8)
    colours[: len(_COLOURS)] = [ImageColor.getrgb(colour) for colour in _COLOURS[:count]]
    if count > len(_COLOURS):
        colours = colours[np.argsort(_largest_first(result))]
    return np.concatenate([np.zeros((1, 3), np.uint8), colours])


def label_image(result: "Segmentation") -> Image.Image:
    """Each label plus one. A palette changes no value, and lets a viewer show them."""
    values = result.labels.numpy().astype(np.uint16) + np.uint16(1)  # "none" wraps round to 0
    if len(result.prompts) > 255:
        return Image.fromarray(values)
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(palette(result).tobytes())
    return image


def overlay(
    result: "Segmentation", longest: int | None = None, *, label: bool = True, boxes: bool = False
) -> Image.Image:
    colours = palette(result)
    if longest and max(result.image.size) > longest:
        result = replace(result, image=shrunk(result.image, longest))
    values = result.labels.numpy().astype(np.int32) + 1
    line = max(1, round(min(values.shape) / 300))
    opacity = np.full(values.shape, round(255 * _OPACITY), np.uint8)
    for alpha, own in ((opacity, values), (opacity.T, values.T)):
        edge = own[line:] != own[:-line]
        alpha[line:][edge] = alpha[:-line][edge] = 255
    opacity[values == 0] = round(255 * (1 - _DIMMED))
    grey = result.image.convert("L").convert("RGB")
    picture = Image.composite(Image.fromarray(colours[values]), grey, Image.fromarray(opacity))
    for region in result.boxes if boxes else ():
        outline(picture, [region.box], tuple(colours[region.index + 1].tolist()))
    if label:
        named, taken = _write_names(picture, result, colours[1:])
        if lines := _the_rest(result, named, colours[1:]):
            caption(picture, lines, (result.leads.amax(0) > 0).float(), taken)
    return picture


def _name(result: "Segmentation", index: int) -> str:
    """There is room for one. Every part's text starts with the same whole."""
    return (result.prompts if result.within else result.texts)[index]


def _the_rest(result: "Segmentation", named: set[int], colours: np.ndarray) -> list[Line]:
    """A key to the colours that have no name on them, and the prompts that have no pixels."""
    areas, seen = result.areas.tolist(), result.seen.tolist()
    written = {_name(result, i) for i in named}  # a repeated prompt has no pixels of its own
    rest = [i for i in _largest_first(result).tolist() if _name(result, i) not in written]
    small = [i for i in rest if areas[i]]
    lines = [
        Line([_name(result, i)], key=colours[i : i + 1], needed=False) for i in small[:_MOST_KEYS]
    ]
    if len(small) > _MOST_KEYS:
        lines.append(Line([f"and {len(small) - _MOST_KEYS:,} more"], needed=False))
    if beaten := [_name(result, i) for i in rest if seen[i] and not areas[i]]:
        lines.append(Line(listing("seen, with no pixels", beaten), needed=False))
    if absent := [_name(result, i) for i in rest if not seen[i] and not areas[i]]:
        lines.append(Line(listing("not seen", absent), bold=True, absent=True))
    return lines


def _write_names(
    picture: Image.Image, result: "Segmentation", colours: np.ndarray
) -> tuple[set[int], list[Bounds]]:
    """On each prompt's largest region, or just above or below a name that is there already."""
    size, draw = type_size(picture), ImageDraw.Draw(picture)
    named, taken = set[int](), list[Bounds]()
    largest: dict[int, Region] = {}
    for region in sorted(result.boxes, key=lambda region: -region.area):
        largest.setdefault(region.index, region)
    for region in largest.values():
        text = Lettering(_name(result, region.index), size).within(14 * size)
        width, height = text.width + size / 2, 1.4 * size
        if width > picture.width or height > picture.height:
            continue
        x, y = _innermost(result.labels.numpy(), region)
        left = min(max(x - width / 2, 0), picture.width - width)
        tops = (min(max(y + (n - 0.5) * height, 0), picture.height - height) for n in (0, -1, 1))
        places = ((left, top, left + width, top + height) for top in tops)
        if place := next((p for p in places if not any(overlap(p, t) for t in taken)), None):
            taken.append(place)
            named.add(region.index)
            colour = colours[region.index]
            ink = "black" if colour @ (0.299, 0.587, 0.114) > 125 else "white"
            draw.rounded_rectangle(place, size / 4, tuple(colour.tolist()), "black")
            text.draw(draw, left + size / 4, place[1] + height / 2, ink)
    return named, taken


def _innermost(labels: np.ndarray, region: Region) -> tuple[int, int]:
    """The x and y that is farthest from the edge: a ring's centre is not on the ring."""
    left, top, right, bottom = region.box
    step = max(1, min(right - left, bottom - top) // 64)
    inside = np.pad(labels[top:bottom:step, left:right:step] == region.index, 1)
    depth = ndimage.distance_transform_edt(inside)[1:-1, 1:-1]
    deepest = np.argwhere(depth == depth.max())
    y, x = deepest[len(deepest) // 2].tolist()
    return left + x * step, top + y * step


def _largest_first(result: "Segmentation") -> np.ndarray:
    return np.lexsort((-result.presence.numpy(), -result.areas.numpy()))


def draw_png(result: "Segmentation") -> bytes:
    picture, colours, order = overlay(result, 1000), palette(result)[1:], _largest_first(result)

    def entry(i: int) -> Patch:
        name, area, rival = printable(result.prompts[i], 28), int(result.areas[i]), result.rivals[i]
        note = read_as(result.prompts[i], result.texts[i], 24)
        below = note and f"\n{note}"
        if area:
            share = area / result.labels.numel()
            return Patch(facecolor=colours[i] / 255, label=f"{name}: {share:.1%}{below}")
        why = "no pixels" if result.seen[i] else verdict(False, rival and printable(rival, 20))
        return Patch(facecolor="none", edgecolor="#9aa0a6", label=f"{name}: {why}{below}")

    def draw() -> Figure:
        entries = [entry(i) for i in order[:MOST_NAMES]]
        if len(order) > MOST_NAMES:
            entries.append(Patch(color="none", label=f"and {len(order) - MOST_NAMES:,} more"))
        lines = sum(str(each.get_label()).count("\n") + 1 for each in entries)
        height = max(5.5 * min(picture.height / picture.width, 1), 0.22 * lines + 0.5)
        width = 5.5 * min(max(picture.width / picture.height, 0.3), 1)
        figure = Figure(figsize=(width + 3, height), layout="constrained")
        axes = figure.add_subplot()
        axes.imshow(picture)
        axes.set_axis_off()
        title = result.within and f"Parts of {printable(result.within, 28)}"
        figure.legend(handles=entries, loc="outside right upper", frameon=False, title=title)
        return figure

    return png(draw, dpi=100)
