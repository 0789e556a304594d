"""An answer with its phrases marked, and the words around it: the same in every view of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from unghost._utils.text import printable_lines

if TYPE_CHECKING:
    from unghost.chat.explanation import ChatExplanation, Phrase


@dataclass(frozen=True)
class Piece:
    """A stretch of the answer, or the tag that follows a phrase."""

    text: str
    phrase: int | None = None  # its place in `phrases`
    doubtful: bool = False
    is_tag: bool = False


def pieces(result: "ChatExplanation") -> Iterator[Piece]:
    """Where phrases overlap, the words go to the shortest. Each still has its tag."""
    shortest_first = sorted(enumerate(result.phrases), key=lambda each: len(each[1].text))
    cuts = {0, len(result.answer)} | {at for p in result.phrases for at in (p.start, p.end)}
    for start, end in pairwise(sorted(cuts)):
        text = printable_lines(result.answer[start:end])
        holding = [(i, p) for i, p in shortest_first if p.start <= start and end <= p.end]
        yield Piece(text, holding[0][0], holding[0][1].doubtful) if holding else Piece(text)
        for place, (i, phrase) in enumerate(each for each in holding if each[1].end == end):
            yield Piece("," * (place > 0) + tag(i, phrase), i, phrase.doubtful, is_tag=True)


def tag(index: int, phrase: "Phrase") -> str:
    """The phrase's number, with a question mark if it is doubtful: colour alone would not do."""
    return f"{index + 1}?" if phrase.doubtful else str(index + 1)


def verdict(phrase: "Phrase") -> str:
    return "doubtful" if phrase.doubtful else "grounded"


def score(phrase: "Phrase") -> str:
    """Two decimals, which never round a doubtful phrase up to the cut."""
    return f"{min(phrase.grounding, 0.49) if phrase.doubtful else phrase.grounding:.2f}"


def heading(result: "ChatExplanation") -> str:
    return "Given answer" if result.given else "The model's answer"


def notes(result: "ChatExplanation") -> list[str]:
    count, doubtful = len(result.phrases), sum(phrase.doubtful for phrase in result.phrases)
    said = ["The answer was cut short at the limit of tokens."] if result.cut_short else []
    if not result.answer.strip():
        return [*said, "The model said nothing."]
    if not count:
        return [*said, "Nothing was judged: no English phrase here claims something visible."]
    said.append(f"Doubtful phrases: {doubtful} of {count}.")
    if result.phrases[0].grid is None:
        said.append(f"The method “{result.method}” says whether, not where: it has no maps.")
    return said
