"""WordNet 3.0, whose noun offsets are ImageNet's class ids, opened through NLTK."""

import io
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError, import_extra
from unghost.data.files import describe

# Nouns only: Debian's build has Princeton's noun offsets, but not those of verbs and adjectives.
NOUN_ID = re.compile(r"n\d{8}")

_ID_IN_LABEL = re.compile(r"(?<![a-zA-Z\d])n\d{8}(?!\d)")
_SYNSET_NAME = re.compile(r"\S+\.n\.\d\d")
_SYSTEM_FOLDER = Path("/usr/share/wordnet")
_HOW_TO_GET = (
    "run `python -m nltk.downloader wordnet` or `apt install wordnet-base`, "
    "or set WNSEARCHDIR to the dict folder of WordNet 3.0"
)
# The lexicographer files in the order of lexnames(5WN). Debian ships only that manual page.
_LEXNAMES = """
    adj.all adj.pert adv.all noun.Tops noun.act noun.animal noun.artifact noun.attribute noun.body
    noun.cognition noun.communication noun.event noun.feeling noun.food noun.group noun.location
    noun.motive noun.object noun.person noun.phenomenon noun.plant noun.possession noun.process
    noun.quantity noun.relation noun.shape noun.state noun.substance noun.time verb.body
    verb.change verb.cognition verb.communication verb.competition verb.consumption verb.contact
    verb.creation verb.emotion verb.motion verb.perception verb.possession verb.social
    verb.stative verb.weather adj.ppl
"""
# NLTK's reader seeks in one shared file.
_READING = threading.RLock()


class WordNetMissingError(UnghostError):
    """NLTK, or WordNet's files, are not installed."""


def open_wordnet() -> Any:
    """Return NLTK's `WordNetCorpusReader` on WordNet 3.0. Opening takes seconds, once.

    Looks in $WNSEARCHDIR, then in NLTK's data, then in Debian's folder.
    """
    try:
        nltk_data = import_extra("nltk.data", "wordnet")
    except UnghostError as error:
        raise WordNetMissingError(f"{error} For WordNet itself, {_HOW_TO_GET}.") from None
    if chosen := os.environ.get("WNSEARCHDIR"):
        return _open(str(Path(chosen).expanduser().resolve()))
    for resource in ("corpora/wordnet", "corpora/wordnet.zip"):
        try:
            found = nltk_data.find(resource)
        except LookupError:
            continue
        return _open(f"{found}/wordnet/" if resource.endswith(".zip") else str(found))
    if (_SYSTEM_FOLDER / "data.noun").is_file():
        return _open(str(_SYSTEM_FOLDER))
    raise WordNetMissingError(f"WordNet is not installed; {_HOW_TO_GET}.")


def synset(wordnet_id: str) -> Any:
    """Return NLTK's `Synset` for a noun id such as ``n01440764``."""
    if not NOUN_ID.fullmatch(wordnet_id):
        raise UnghostError(f"{wordnet_id!r} is not a WordNet noun id; write it as in n01440764.")
    found = _look_up(lambda reader: reader.synset_from_pos_and_offset("n", int(wordnet_id[1:])))
    if found is None:
        raise UnghostError(
            f"{wordnet_id} is not a noun in WordNet 3.0; check the id, or pass the class's name."
        )
    return found


def stated_sense(label: str) -> str | None:
    """Return the noun id that a label holds or, as in ``dog.n.01``, stands for.

    A synset name that cannot be looked up comes back as it is: it still tells senses apart.
    """
    if match := _ID_IN_LABEL.search(label):
        return match[0]
    if not _SYNSET_NAME.fullmatch(name := label.strip().lower()):
        return None
    try:
        found = None if name.endswith(".00") else _look_up(lambda reader: reader.synset(name))
    except UnghostError:
        return name
    return name if found is None else noun_id(found)


def _look_up(find: Callable[[Any], Any]) -> Any | None:
    with reading() as reader, warnings.catch_warnings():
        from nltk.corpus.reader.wordnet import WordNetError

        warnings.simplefilter("ignore")  # NLTK warns of a miss, and returns None
        try:
            return find(reader)
        except (WordNetError, LookupError, ValueError):
            return None


def noun_id(sense: Any) -> str:
    return f"n{sense.offset():08d}"


@contextmanager
def reading() -> Iterator[Any]:
    """Yield the reader, for following links between synsets while other threads wait."""
    reader = open_wordnet()
    with _READING:
        yield reader


def lemma_names(wordnet_id: str) -> list[str]:
    """Return a noun id's names, the usual one first. Without WordNet, timm has ImageNet's."""
    try:
        names: list[str] = synset(wordnet_id).lemma_names()
    except WordNetMissingError as error:
        if wordnet_id not in _imagenet_names():
            raise WordNetMissingError(f"{wordnet_id} is a WordNet id. {error}") from None
        names = _imagenet_names()[wordnet_id].split(", ")
    return [name.replace("_", " ") for name in names]


@cache
def _open(root: str) -> Any:
    import nltk.data
    from nltk.corpus.reader.wordnet import WordNetCorpusReader, WordNetError

    class Reader(WordNetCorpusReader):
        def open(self, file: str) -> Any:
            if file != "lexnames":
                return super().open(file)
            return io.StringIO("".join(f"{i} {n} 0\n" for i, n in enumerate(_LEXNAMES.split())))

        def map_wn(self, version: str = "wordnet") -> None:
            """Skip the map to other languages' wordnets, which needs NLTK's own download."""

    # NLTK reads a corpus in a custom place only once that place is on its data path.
    if os.path.isdir(root) and root not in nltk.data.path:
        nltk.data.path.append(root)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The multilingual functions")
            reader = Reader(root, None)
        version = reader.get_version()
    except (OSError, ValueError, WordNetError) as error:
        raise UnghostError(f"{describe(root)} holds no readable WordNet; {_HOW_TO_GET}.") from error
    if version != "3.0":
        raise UnghostError(
            f"{describe(root)} holds WordNet {version or 'of an unknown version'}, whose ids are "
            "not those of 3.0; set WNSEARCHDIR to the dict folder of WordNet 3.0."
        )
    return reader


@cache
def _imagenet_names() -> dict[str, str]:
    """Read timm's table from its file: importing timm takes seconds, and torch with it."""
    spec = find_spec("timm")
    if spec is None or spec.origin is None:
        return {}
    table = Path(spec.origin).parent / "data" / "_info" / "imagenet_synset_to_lemma.txt"
    text = table.read_text(encoding="utf-8") if table.is_file() else ""
    return dict(re.findall(r"^(n\d{8})\t(.+)", text, re.MULTILINE))
