"""Writes python/unghost/chat/wordnet_classes.txt from WordNet 3.0.

python tools/make_word_classes.py      # needs the `wordnet` extra, and WordNet's files
"""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from make_lexicon import CORRECTIONS, VISIBLE, licence
from unghost.data.lexicon import lexicon
from unghost.data.wordnet import open_wordnet

TABLE = Path(__file__).parents[1] / "python/unghost/chat/wordnet_classes.txt"
HEADER = """\
# The parts of speech of English words. Made by tools/make_word_classes.py from WordNet 3.0: do not
# edit. A word is an adjective or an adverb here only if it usually is one. The things that
# data/lexicon.tsv names are left out.
#
"""
UNSEEN = 0.3  # the uses granted to a sense that WordNet's tagged texts lack
VISIBLE_SHARE = 0.25  # of a noun's uses. The texts are prose, where most tables hold figures.


def classes(word: str, uses: Counter[str], corrected: set[str]) -> Iterator[str]:
    noun, verb, adjective, adverb = (uses[part] for part in ("noun", "verb", "adj", "adv"))
    if verb:
        yield "verb"
    if verb > noun + adjective:
        yield "usually-verb"
    if word in corrected:
        return
    if adverb > noun + verb + adjective:
        yield "adverb"
    elif adjective > noun:
        yield "adjective"
    elif uses["visible"] < VISIBLE_SHARE * noun:
        yield "abstract"
    elif noun and not lexicon().senses(word)[0]:
        yield "thing"


def main() -> None:
    reader = open_wordnet()
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for synset in reader.all_synsets():
        part, _, topic = synset.lexname().partition(".")
        visible = part == "noun" and topic in {*VISIBLE, "substance"}
        for lemma in synset.lemmas():
            if re.fullmatch(r"[a-z]{2,}", lemma.name()):
                count = lemma.count() + UNSEEN
                uses[lemma.name()].update({part: count, "visible": visible * count})
    corrected = {line.split("\t")[0] for line in CORRECTIONS.read_text("utf-8").splitlines()}
    members = defaultdict(list)
    for word in sorted(uses):
        for name in classes(word, uses[word], corrected):
            members[name].append(word)
    with reader.open("verb.exc") as file:
        irregular = {line.split()[0] for line in file}
    members["past"] = sorted(w for w in irregular if w.isalpha() and not w.endswith(("s", "ing")))
    blocks = (
        f"[{name}]\n{textwrap.fill(' '.join(members[name]), 100)}\n" for name in sorted(members)
    )
    TABLE.write_text(HEADER + licence(reader) + "".join(blocks), encoding="utf-8")


if __name__ == "__main__":
    main()
