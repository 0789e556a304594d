"""Each page's Python blocks and `unghost` commands run, in order, on small models."""

import shlex
from itertools import pairwise

import pytest

from docs.manual import PAGES, command_name, commands, tokens, unghost_commands
from unghost.cli.options import with_ray_address

# A command that holds one of these texts is only parsed.
CANNOT_RUN = {
    "--ray": "It needs a cluster",
    "--strategy llm": "It needs a server",
    "--strategy local": "Random weights write no words",
    "unghost app": "It serves until it is stopped",
    "open_clip:ViT-B-16/laion2b_s34b_b88k": "The paper's tables need its datasets",
    "-c toilet": "The measured results need the real images and weights",
}


def blocks(page):
    return [token for token in tokens(page) if token.type == "fence"]


def shell_commands(page):
    scripts = (block.content for block in blocks(page) if block.info != "python")
    return [words for script in scripts for words in unghost_commands(script)]


def has_examples(page):
    return shell_commands(page) or any(block.info == "python" for block in blocks(page))


def parse(words):
    name = command_name(words)
    commands()[name].make_context(name, with_ray_address(words[len(name.split()) :]))


@pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page)])
def test_the_examples_run(page, workplace, run_cli):
    options = (pair for words in shell_commands(page) for pair in pairwise(words))
    workplace(leave_out=[value for flag, value in options if flag == "--out"])
    namespace = {}
    for block in blocks(page):
        if block.info == "python":
            # The blank lines make a traceback's line numbers those of the page.
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)
            continue
        for words in unghost_commands(block.content):
            line = shlex.join(words)
            if any(text in line for text in CANNOT_RUN):
                parse(words)
            else:
                done = run_cli(*words[1:])
                assert done.status == 0, f"{line}\n{done.err}"


def test_every_excuse_is_used():
    lines = [shlex.join(words) for page in PAGES for words in shell_commands(page)]
    assert [text for text in CANNOT_RUN if not any(text in line for line in lines)] == []


def test_commands_are_found_in_scripts():
    script = (
        "pip install . && unghost demo  # it's short\n# unghost no\nunghost run 'a b' \\\n -p x"
    )
    expected = [["unghost", "demo"], ["unghost", "run", "a b", "-p", "x"]]
    assert list(unghost_commands(script)) == expected


def test_parsing_refuses_an_unknown_flag():
    with pytest.raises(Exception, match="No such option"):
        parse(["unghost", "concepts", "discover", "photos", "--ray", "--wrokers", "8"])
