import sqlite3
from contextlib import closing

import pytest

from unghost import UnghostError, UnghostWarning
from unghost.concepts.work import FILE, key, open_work


@pytest.mark.parametrize("damage", ["data = x'0000'", "facts = '[2]'", "facts = '[1'", "data = 5"])
def test_a_damaged_result_is_never_returned_and_is_made_again(tmp_path, damage):
    with open_work(tmp_path) as work:
        work.put([(key("a"), [1], b"\1\2"), (key("b"), "sound", b"\3")])
        with closing(sqlite3.connect(tmp_path / FILE)) as connection, connection:
            connection.execute(f"UPDATE results SET {damage} WHERE key = ?", (key("a"),))
        with pytest.raises(UnghostError, match="damaged"):
            work[key("a")]
        with pytest.warns(UnghostWarning, match="damaged"):
            assert key("a") not in work
        work.put([(key("a"), [1], b"\1\2")])
        assert (work[key("a")], work[key("b")]) == (([1], b"\1\2"), ("sound", b"\3"))


def test_work_that_cannot_be_kept_fails_on_opening(tmp_path):
    (tmp_path / FILE).mkdir()
    with pytest.raises(UnghostError, match="Cannot use"), open_work(tmp_path):
        pass
