"""A few nouns, in the files of WordNet 3.0."""

from pathlib import Path

_LINE_BYTES = 200  # a synset's id is its offset in the file


def write_wordnet(folder, nouns) -> dict[str, int]:
    """Each noun is (lemmas, lexicographer file, parent's lemmas). Returns their offsets."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    offsets = {lemmas: _LINE_BYTES * row for row, (lemmas, _, _) in enumerate(nouns, 1)}
    lines, index = ["  1 WordNet 3.0 Copyright 2006 by Princeton University."], {}
    for lemmas, file, parent in nouns:
        links = [f"~ {offsets[child]:08d} n 0000" for child, _, above in nouns if above == lemmas]
        links += [f"@ {offsets[parent]:08d} n 0000"] if parent else []
        words = [f"{lemma} 0" for lemma in lemmas.split()]
        start = f"{offsets[lemmas]:08d} {file:02d} n {len(words):02d}"
        lines.append(" ".join([start, *words, f"{len(links):03d}", *links, f"| a {lemmas}"]))
        for lemma in lemmas.split():
            index.setdefault(lemma, []).append(f"{offsets[lemmas]:08d}")
    for part in ("noun", "verb", "adj", "adv"):
        kept = lines if part == "noun" else lines[:1]
        text = "".join(line.ljust(_LINE_BYTES - 1) + "\n" for line in kept)
        (folder / f"data.{part}").write_bytes(text.encode())
        (folder / f"index.{part}").touch()
        (folder / f"{part}.exc").touch()
    rows = (f"{k} n {len(v)} 0 {len(v)} 0 {' '.join(v)}\n" for k, v in sorted(index.items()))
    (folder / "index.noun").write_text("".join(rows))
    return offsets
