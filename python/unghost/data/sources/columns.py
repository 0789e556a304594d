"""Which column of a table of images holds what, and the names of its numbered classes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from unghost._utils.errors import UnghostError
from unghost.data import tables

if TYPE_CHECKING:
    import pyarrow as pa

Kind = Literal["image", "bytes", "text", "other"]
_IMAGE = re.compile(r"(image|img|photo|picture|jpe?g|png|webp)s?([ _.-]?(bytes|data))?|bytes", re.I)
_MASK = re.compile(
    r"(.*[ _.-])?(mask|annotation|label|seg|segmentation)s?([ _.-]?(map|bytes))?", re.I
)
_OBJECTS = ("objects", "annotations")
_CATEGORIES = ("category", "category_id", "label")


@dataclass(frozen=True)
class Columns:
    """Those that the user named."""

    image: str | None = None
    label: str | None = None
    mask: str | None = None

    def __bool__(self) -> bool:
        return any(name is not None for name in vars(self).values())


class Picture(NamedTuple):
    """A cell of images: where its bytes are, as in an `Item`, and what the table calls it."""

    file: str
    span: tuple[int, int] | None
    name: str | None


class Table(ABC):
    shown: str
    kinds: Mapping[str, Kind]
    features: Mapping[str, Any]
    """As the datasets library writes them in JSON, for the columns that have any."""
    objects: Mapping[str, Sequence[str]]
    """The fields of each column of records."""

    @abstractmethod
    def rows(self, pictures: Sequence[str], others: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Each of `pictures` gives a `Picture` or None. The photo is first, then any mask."""

    @abstractmethod
    def place(self, row: int) -> str:
        """The id of a row that has no name of its own."""

    def describe_schema(self, schema: "pa.Schema") -> None:
        self.kinds = {field.name: _kind(field.type) for field in schema}
        self.objects = {field.name: _field_names(field.type) for field in schema}

    def holds_images(self, chosen: Columns) -> bool:
        """Or else it may list their paths, beside thumbnails or the bytes of something else."""
        if chosen.image is not None:
            return True
        holders = self._holders()
        return any(map(_IMAGE.fullmatch, holders)) or bool(holders and not self.name_column())

    def image_column(self, chosen: Columns) -> str:
        if chosen.image is not None:
            return self._required(chosen.image, "image", ("image", "bytes", "text"))
        holders = [name for name in self._holders() if name != chosen.mask]
        named = list(filter(_IMAGE.fullmatch, holders))
        unnamed = [name for name in holders if not _MASK.fullmatch(name)]
        if found := self._only(named or unnamed, "image") or self.name_column():
            return found
        raise UnghostError(
            f"{self.shown} has no column of images among {list(self.kinds)!r:.200}; name it with "
            "image_column (--image-column)."
        )

    def mask_column(self, chosen: Columns, image: str) -> str | None:
        if chosen.mask is not None:
            return self._required(chosen.mask, "mask", ("image", "bytes"))
        holders = (name for name, kind in self.kinds.items() if kind in ("image", "bytes"))
        return self._only([n for n in holders if n != image and _MASK.fullmatch(n)], "mask")

    def name_column(self) -> str | None:
        texts = tuple(name for name, kind in self.kinds.items() if kind == "text")
        return tables.find_columns(texts, ("image",), self.shown).get("image")

    def label_column(self, chosen: Columns) -> str | None:
        if chosen.label is not None:
            return self._required(chosen.label, "label", ("text", "other"))
        ranks = {name: tables.header_rank(name, "label") for name in self.plain_columns}
        named = {name: rank for name, rank in ranks.items() if rank is not None}
        best = [name for name, rank in named.items() if rank == min(named.values())]
        return self._only(best or [n for n in self.plain_columns if self.classes(n)], "label")

    def shapes_column(self) -> str | None:
        """That of COCO's objects, with their outlines."""
        found = [n for n in _OBJECTS if "segmentation" in self.objects.get(n, ())]
        return self._only([name for name in found if self._category(name)], "label")

    @property
    def plain_columns(self) -> tuple[str, ...]:
        return tuple(name for name, kind in self.kinds.items() if kind in ("text", "other"))

    def classes(self, column: str) -> Sequence[str]:
        """The names of a ``ClassLabel``, alone, in a list or as the category of objects."""
        feature = _element(self.features.get(column))
        if category := self._category(column):
            feature = _element(feature.get(category))
        names: Sequence[str] = feature["names"] if feature.get("_type") == "ClassLabel" else ()
        return names

    def labels(self, column: str, cell: Any, names: Mapping[int, str]) -> Any:
        """A cell with names for its numbers. A test split has -1 for "not labelled"."""
        if cell is not None and (category := self._category(column)):
            cell = field_of(cell, category)
        if cell is None or not names:
            return cell
        values = cell if isinstance(cell, list) else [cell]
        if -1 in values and -1 not in names:
            return None
        if odd := [value for value in values if type(value) is int and value not in names]:
            raise UnghostError(f"its label {odd[0]} is no class's number")
        return [names[value] if type(value) is int else value for value in values]

    def _category(self, column: str) -> str | None:
        return next((name for name in _CATEGORIES if name in self.objects.get(column, ())), None)

    def _holders(self) -> list[str]:
        return [
            name
            for name, kind in self.kinds.items()
            if kind == "image" or (kind == "bytes" and _IMAGE.fullmatch(name))
        ]

    def _only(self, names: Sequence[str], role: str) -> str | None:
        if len(names) > 1:
            raise UnghostError(
                f"{self.shown}: columns {' and '.join(map(repr, names))} could each hold the "
                f"{role}s; name one with {role}_column (--{role}-column)."
            )
        return names[0] if names else None

    def _required(self, name: str, role: str, kinds: Sequence[Kind]) -> str:
        if name not in (fitting := [each for each, kind in self.kinds.items() if kind in kinds]):
            raise UnghostError(
                f"{self.shown} has no column of {role}s called {name!r:.60}; name one of "
                f"{fitting!r:.200}."
            )
        return name


def field_of(records: Any, name: str) -> Any:
    """Objects are a list of records, or a record of lists."""
    if isinstance(records, dict):
        return records.get(name)
    return [(record or {}).get(name) for record in records]


def _element(feature: Any) -> dict[str, Any]:
    """Without the lists round it, in the notation of any release of the library."""
    if isinstance(feature, list) and feature:
        return _element(feature[0])
    if not isinstance(feature, dict):
        return {}
    is_list = feature.get("_type") in ("List", "LargeList", "Sequence")
    return _element(feature.get("feature")) if is_list else feature


def _kind(kind: "pa.DataType") -> Kind:
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if pa.types.is_struct(kind):
        return (
            "image" if {"bytes"} <= {field.name for field in kind} <= {"bytes", "path"} else "other"
        )
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return "bytes"
    return "text" if kind in (pa.string(), pa.large_string(), pa.string_view()) else "other"


def _field_names(kind: "pa.DataType") -> list[str]:
    import pyarrow as pa

    kind = getattr(kind, "value_type", kind)
    return [field.name for field in kind] if pa.types.is_struct(kind) else []
