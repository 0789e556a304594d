"""Reading a folder of answers. Every file in it gets a status."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data.files import describe
from unghost.data.text import parse_json, read_text

FORMAT, FORMAT_VERSION = "unghost-user-study-answers", 1
NONE = 2  # the choice "None of them", which is right for a photo's third prompt
STATUSES = ("used", "failed_check", "copy", "conflict", "incomplete", "other_study", "unreadable")
_RANGES = {"choice": range(3), "confidence": range(1, 6), "trust": range(1, 6)}
_LARGEST_BYTES = 2**20


@dataclass
class AnswerFile:
    name: str
    status: str = "used"
    reason: str = ""
    participant: int | None = None
    answers: list[dict[str, Any]] = field(default_factory=list)

    def left_out(self, status: str, reason: str) -> "AnswerFile":
        self.status, self.reason = status, reason
        return self


def read_answers(folder: str | os.PathLike[str], key: dict[str, Any]) -> list[AnswerFile]:
    """Also those in its subfolders."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise UnghostError(f"{describe(folder)} is not a folder: give the one with the answers.")
    files = [_read(path, path.relative_to(root).as_posix(), key) for path in sorted(_paths(root))]
    by_number = defaultdict(list)
    for file in files:
        if file.status == "used":
            by_number[file.participant].append(file)
    for number, own in by_number.items():
        # "answers (1).json" is the copy.
        first, *others = sorted(own, key=lambda file: len(file.name))
        if any(file.answers != first.answers for file in others):
            for file in own:
                reason = f"{len(own)} files are of participant {number}, and they differ: keep one"
                file.left_out("conflict", reason)
            continue
        for file in others:
            file.left_out("copy", f"the same answers as {first.name}")
        (check,) = (answer for answer in first.answers if answer["map"] == key["check"])
        if check["choice"] != key["maps"][key["check"]]["prompt"]:
            first.left_out("failed_check", "the attention check was answered wrongly")
    return files


def _paths(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UnghostError(f"Cannot read {describe(error.filename)} ({error.strerror}).")

    for folder, _, names in os.walk(root, onerror=refuse, followlinks=True):
        yield from (Path(folder, name) for name in names)


def _read(path: Path, name: str, key: dict[str, Any]) -> AnswerFile:
    file = AnswerFile(name)
    try:
        content = parse_json(read_text(path, limit=_LARGEST_BYTES), "the file")
    except UnghostError as error:
        return file.left_out("unreadable", str(error).replace(describe(path), "the file"))
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return file.left_out("unreadable", "it is not a file that a study's page saved")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        reason = f"its format_version is {version!r:.20}: it was edited, or needs a newer unghost"
        return file.left_out("unreadable", reason)
    if content.get("study") != key["study"]:
        return file.left_out("other_study", f"it is of the study {content.get('study')!r:.40}")
    number, answers = content.get("participant"), content.get("answers")
    if not _is_in(number, range(1, len(key["lists"]) + 1)):
        return file.left_out("unreadable", f"the study has no participant {number!r:.20}")
    file.participant = int(content["participant"])
    maps = [entry // 2 for entry in key["lists"][file.participant - 1]]
    if not isinstance(answers, list) or len(answers) > len(maps):
        return file.left_out("unreadable", f'"answers" is not a list of {len(maps)}')
    if len(answers) < len(maps):
        return file.left_out("incomplete", f"it has {len(answers)} of {len(maps)} answers")
    for place, (answer, shown) in enumerate(zip(answers, maps, strict=True), 1):
        if not isinstance(answer, dict) or not _is_in(answer.get("map"), range(shown, shown + 1)):
            return file.left_out("unreadable", f"answer {place} is not for the map that was shown")
        for question, allowed in _RANGES.items():
            if (value := answer.get(question)) is None:
                return file.left_out("incomplete", f"answer {place} has no {question}")
            if not _is_in(value, allowed):
                return file.left_out("unreadable", f"answer {place} has {question} {value!r:.20}")
        seconds: Any = answer.get("seconds")
        if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
            return file.left_out("unreadable", f"answer {place} has seconds {seconds!r:.20}")
        file.answers.append({n: int(answer[n]) for n in ("map", *_RANGES)} | {"seconds": seconds})
    return file


def _is_in(value: object, allowed: range) -> bool:
    return type(value) in (int, float) and value in allowed
