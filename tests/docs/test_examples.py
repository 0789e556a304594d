"""Each page's Python blocks and `unghost` commands run, in order, on small models."""

import shlex
from itertools import pairwise

import pytest

from docs.manual import PAGES, command_name, commands, tokens, unghost_commands
from unghost.cli.options import with_ray_address

PYTHON = ("python", "py")
# A command or a Python block that holds one of these texts is only parsed.
CANNOT_RUN = {
    "--ray": "It needs a cluster",
    "torch.cuda.graph": "It needs a GPU",
    "--strategy llm": "It needs a server",
    "--strategy local": "Random weights write no words",
    "unghost app": "It serves until it is stopped",
    "open_clip:ViT-B-16/laion2b_s34b_b88k": "The paper's tables need its datasets",
    "-c toilet": "The measured results need the real images and weights",
    "discover first-8": "Likewise",
}


def blocks(page):
    return [token for token in tokens(page) if token.type == "fence"]


def shell_commands(page):
    scripts = (block.content for block in blocks(page) if block.info not in PYTHON)
    return [words for script in scripts for words in unghost_commands(script)]


def examples(page):
    python = [block.content for block in blocks(page) if block.info in PYTHON]
    return python + [shlex.join(words) for words in shell_commands(page)]


def can_run(example):
    return not any(text in example for text in CANNOT_RUN)


def parse(words):
    name = command_name(words)
    commands()[name].make_context(name, with_ray_address(words[len(name.split()) :]))


@pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run(page, workplace, run_cli):
    options = (pair for words in shell_commands(page) for pair in pairwise(words))
    workplace(leave_out=[value for flag, value in options if flag == "--out"])
    namespace = {}
    for block in blocks(page):
        if block.info in PYTHON:
            # The blank lines make a traceback's line numbers those of the page.
            code = compile("\n" * (block.map[0] + 1) + block.content, page, "exec")
            if can_run(block.content):
                exec(code, namespace)
            continue
        for words in unghost_commands(block.content):
            if not can_run(line := shlex.join(words)):
                parse(words)
                continue
            done = run_cli(*words[1:])
            # The doctor may rightly find fault with this machine, such as a GPU with no kernels.
            assert done.status in ((0, 1) if "doctor" in words else (0,)), f"{line}\n{done.err}"


def test_every_excuse_is_used():
    manual = "\n".join(example for page in PAGES for example in examples(page))
    assert [text for text in CANNOT_RUN if text not in manual] == []


def test_commands_are_found_in_scripts():
    script = (
        "pip install . && unghost demo  # it's short\n# unghost no\nunghost run 'a b' \\\n -p x"
    )
    expected = [["unghost", "demo"], ["unghost", "run", "a b", "-p", "x"]]
    assert list(unghost_commands(script)) == expected


def test_parsing_refuses_an_unknown_flag():
    with pytest.raises(Exception, match="No such option"):
        parse(["unghost", "concepts", "discover", "photos", "--ray", "--wrokers", "8"])
