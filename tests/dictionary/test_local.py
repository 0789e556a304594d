from itertools import count

import pytest

from unghost import UnghostWarning
from unghost.dictionary import from_local_model
from unghost.models.auxiliary.chat import ChatModel


def test_lists_are_filled_over_several_replies_and_cached(tmp_path, monkeypatch):
    numbers, openings = count(), []

    def reply(self, question, *, opening, max_tokens, seed):
        openings.append(opening)
        if "dog" in question:
            return " Dog\n2. Dog\n"
        return " Cat\n" + "".join(f"2. **Thing {next(numbers)}**: it is one\n" for _ in range(4))

    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(ChatModel, "reply", reply)
    (tmp_path / "config.json").write_text("{}")
    with pytest.warns(UnghostWarning, match="'dog': the model gave only 0 of 15"):
        words = from_local_model(["cat", "dog"], model=tmp_path, attempts=4)
    assert list(words) == ["cat"]
    assert len(words["cat"]) == 40
    assert all(word.startswith("thing") for word in words["cat"])
    assert openings[1].endswith("4. thing 3\n5.")
    assert (words.provenance["model"], words.provenance["model_written"]) == (tmp_path.name, True)

    openings.clear()
    assert from_local_model(["cat"], model=tmp_path) == words
    assert openings == []
