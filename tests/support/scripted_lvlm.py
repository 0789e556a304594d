"""A stand-in chat model whose answers follow colours, and whose residuals are planted."""

import json
import re
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from unghost.models.lvlm import LVLM, Answer, ImagePrefix

NAMES = ("cat", "dog", "bus")
COLOURS = ((240, 20, 20), (20, 240, 20), (20, 20, 240))
SYNONYMS = {"cat": "kitten", "dog": "puppy", "bus": "coach"}
WIDTH = 32
_WORDS = ("the", *NAMES, "no", "-", "yes", "catalogue", "again")
_BASIS = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))).Q
DIRECTIONS = dict(zip(_WORDS, _BASIS, strict=False))
TOKENS = (*_WORDS, *SYNONYMS.values())
HEAD = torch.stack([*DIRECTIONS.values(), *(0.7 * DIRECTIONS[name] for name in SYNONYMS)])
LEFT = {(0, 0, 20, 20), (0, 18, 20, 38)}
RIGHT = {(30, 0, 50, 20), (30, 18, 50, 38)}


def scene(seed, subject=None, other=None, *, filled=False):
    """Of its six grid crops, those in `LEFT` show the subject and those in `RIGHT` the other."""
    pixels = np.full((38, 50, 3), 128)
    for name, columns in ((subject, slice(None if filled else 15)), (other, slice(37, None))):
        if name:
            pixels[:, columns] = COLOURS[NAMES.index(name)]
    noise = np.random.default_rng(seed).integers(-10, 10, pixels.shape)
    return Image.fromarray((pixels + noise).astype(np.uint8))


PAIRS = [("cat", "dog"), ("cat", "dog"), ("cat", None), ("dog", None), ("bus", None), ("bus", None)]


def write_scenes(folder) -> Path:
    """Three images with a cat, three with a dog, of which two are shared, and two with a bus."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i, pair in enumerate(PAIRS):
        scene(i, *pair).save(Path(folder, f"{i}.png"))
    return Path(folder)


# For each kind of source that `write_sources` makes: its paths, image root and name for image 0.
SOURCES = {
    "folder": (["photos"], None, "0.png"),
    "glob": (["photos/*.png"], None, "0.png"),
    "list": ([f"photos/{i}.png" for i in range(len(PAIRS))], None, "photos/0.png"),
    "manifest": (["lists/photos.csv"], "photos", "0.png"),
    "coco": (["lists/coco.json"], "photos", "0.png"),
    "tars": (["first.tar", "rest.tar.gz"], None, "first.tar/0.png"),
}


def write_sources() -> None:
    """The scenes as each of `SOURCES`, in the current folder."""
    files = sorted(write_scenes("photos").iterdir())
    Path("lists").mkdir()
    Path("lists/photos.csv").write_text("\n".join(["image", *(file.name for file in files)]))
    images = [{"id": i, "file_name": file.name} for i, file in enumerate(files)]
    coco = {"images": images, "annotations": [], "categories": []}
    Path("lists/coco.json").write_text(json.dumps(coco))
    for name, mode, members in (("first.tar", "w", files[:2]), ("rest.tar.gz", "w:gz", files[2:])):
        with tarfile.open(name, mode) as tar:
            for file in members:
                tar.add(file, file.name)


def write_classes(folder, each=2) -> Path:
    for i, name in enumerate(NAMES):
        Path(folder, name).mkdir(parents=True)
        for j in range(each):
            scene(100 + 10 * i + j, name).save(Path(folder, name, f"{j}.png"))
    return Path(folder)


class Killed(BaseException):
    pass


class ScriptedLVLM(LVLM):
    """`looked` and `asked` log the finished work. It dies on call number `dies_at`."""

    device = torch.device("cpu")

    def __init__(self, name="scripted", *, names=NAMES, dies_at=None, mumbles=False):
        self.name, self.width = name, WIDTH
        self.names, self.dies_at, self.mumbles = names, dies_at, mumbles
        self.looked, self.asked, self.calls = [], [], 0

    def fingerprint(self):
        return f"weights of {self.name}"

    def _exact_weights(self):
        return None

    def _layers(self):
        return []

    def _probe(self):
        return []

    def look(self, images):
        self._call()
        prefixes = []
        for image in images:
            distances = np.abs(np.asarray(image, int)[:, :, None] - np.array(COLOURS)).max(-1)
            shares = (distances < 30).mean((0, 1))
            shown = [self.names[i] for i in np.argsort(-shares) if shares[i] > 0.1]
            self.looked.append(zlib.crc32(image.tobytes()))
            prefixes.append(ImagePrefix((self.looked[-1], shown), self))
        return prefixes

    def read(self, questions):
        self._call()
        rows = [(*(q.prefix.cache if q.prefix else (0, [])), q.text) for q in questions]
        self.asked += [(picture, text) for picture, _, text in rows]
        return _Dialogue(self, rows)

    def logits(self, residuals):
        return residuals @ HEAD.T

    def unembedding(self, tokens):
        return HEAD[list(tokens)]

    def first_token(self, word):
        named = [token for name, token in zip(self.names, NAMES, strict=True) if word in name]
        return TOKENS.index(named[0]) if named else 0

    def token_text(self, token):
        return f" {TOKENS[token]}"

    def reply(self, shown, text):
        mentioned = [name for name in self.names if name in text]
        if text.startswith("Identify"):
            return ", ".join(f"{name.title()}s, {name}" for name in shown).replace("ss", "ses")
        if text.startswith("Describe"):
            return "A catalogue" + "".join(f" with a {name}" for name in shown * 2) + "."
        if "What" in text:
            return " " + " and a ".join(shown or mentioned or ["wall"]) + "."
        if self.mumbles:
            return "Well, perhaps."
        return "Yes." if set(mentioned) & set(shown) else "No."

    def _call(self):
        self.calls += 1
        if self.calls == self.dies_at:
            raise Killed


class _Dialogue:
    def __init__(self, model, rows):
        self._model, self._rows = model, rows

    def generate(self, max_tokens, stop=None):
        return [self._answer(row, self._model.reply(*row[1:]), max_tokens) for row in self._rows]

    def force(self, answers):
        return [self._answer(row, end) for row, (_, end) in zip(self._rows, answers, strict=True)]

    def repeat(self, answers):
        """Whatever it is made to say, it keeps predicting its own first word."""
        pairs = zip(answers, self.next_residuals(), strict=True)
        return [replace(said, residuals=own.expand_as(said.residuals)) for said, own in pairs]

    def next_residuals(self):
        return torch.cat([answer.residuals for answer in self.generate(1)])

    def _answer(self, row, text, most=None):
        """A word's residual is its direction, but a repeated word's is that of "again".

        A name that is neither shown nor asked about is not predicted: its residual is "the".
        """
        known = dict(zip(self._model.names, NAMES, strict=True))
        pieces = re.findall(rf" ?(?:(?:{'|'.join(map(re.escape, known))})(?!\w)|\w+)|\W", text)
        pieces = pieces[:most]
        words = [known.get(piece.strip(), piece.strip().lower()) for piece in pieces]
        words = ["again" if word in words[:i] else word for i, word in enumerate(words)]
        tokens = [_WORDS.index(word) if word in _WORDS else 0 for word in words]
        generator = torch.Generator().manual_seed(zlib.crc32(repr(row).encode()))
        noise = 0.1 * torch.randn(len(tokens), WIDTH, generator=generator)
        unseen = [known[name] for name in known if name not in row[1] and name not in row[2]]
        predicted = [0 if _WORDS[token] in unseen else token for token in tokens]
        return Answer("".join(pieces), tokens, pieces, 8 * HEAD[predicted] + noise)


class Misnaming(ScriptedLVLM):
    """It answers yes and no rightly, but calls what it sees by words that no name resembles."""

    def reply(self, shown, text):
        if "What" in text and shown:
            return " " + {"cat": "yes", "dog": "no", "bus": "catalogue"}[shown[0]]
        return super().reply(shown, text)
