"""Each page's Python blocks and `unghost` commands run, in order, on small models."""

import pytest

from docs.manual import PAGES, examples, parse, run_examples, tokens, unghost_commands

# A command or a Python block that holds one of these texts is only parsed.
CANNOT_RUN = {
    "--ray": "It needs a cluster",
    "torch.cuda.graph": "It needs a GPU",
    "--strategy llm": "It needs a server",
    "--strategy local": "Random weights write no words",
    "study analyse": "It needs people's answers",
    "study.analyse": "Likewise",
    "unghost app": "It serves until it is stopped",
    "open_clip:ViT-B-16/laion2b_s34b_b88k": "The paper's tables need its datasets",
    "-c toilet": "The measured results need the real images and weights",
    "open_clip:RN50/openai": "Likewise",
}


@pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(tokens(page))])
def test_the_examples_run(page, workplace, run_cli):
    run_examples(page, tokens(page), CANNOT_RUN, workplace, run_cli)


def test_every_excuse_is_used():
    manual = "\n".join(example for page in PAGES for example in examples(tokens(page)))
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
