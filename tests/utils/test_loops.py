import sys

from unghost._utils.loops import progress


def test_a_log_gets_whole_lines_on_stderr(capsys):
    with progress("Photos", 3, unit="images") as advance:
        advance(3)
    with progress("Hidden", 3, show=False) as advance:
        advance(3)
    out, err = capsys.readouterr()
    assert (out, "\r" in err) == ("", False)
    assert [line.split(",")[0] for line in err.splitlines()] == ["Photos: 0/3", "Photos: 3/3"]
    assert "images/s" in err


def test_a_terminal_gets_a_bar_that_is_redrawn(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress("Photos", 3) as advance:
        advance(3)
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), err.count("\r")) == ("", 1, 2)
