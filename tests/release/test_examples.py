"""The released manual's examples run unchanged. examples.md has them, under each page's name."""

import pytest

from docs.conftest import _stock, workplace  # noqa: F401
from docs.manual import PAGES, can_run, examples, run_examples, sections, tokens
from docs.test_examples import CANNOT_RUN

FILE = "tests/release/examples.md"
RELEASED = {heading.content: part for heading, part in sections(FILE)}
# What the release's own tests only parsed. It needs a cluster, a GPU, a server or real data.
COULD_NOT_RUN = (
    "--ray",
    "torch.cuda.graph",
    "--strategy llm",
    "--strategy local",
    "unghost app",
    "open_clip:ViT-B-16/laion2b_s34b_b88k",
    "-c toilet",
    "discover first-8",
)


def steps(part, excuses):
    return [(example, can_run(example, excuses)) for example in examples(part)]


def in_order(some, among):
    rest = iter(among)
    return all(each in rest for each in some)


def run_already(part):
    """Whether tests/docs runs all these examples, in this order, on a page of today's manual."""
    today = (steps(tokens(page), CANNOT_RUN) for page in PAGES)
    return any(in_order(steps(part, COULD_NOT_RUN), each) for each in today)


def pages():
    for page, part in RELEASED.items():
        if examples(part):
            skip = pytest.mark.skipif(run_already(part), reason="tests/docs runs the same examples")
            yield pytest.param(page, marks=skip)


@pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")
@pytest.mark.parametrize("page", list(pages()))
def test_the_released_examples_run(page, workplace, run_cli):  # noqa: F811
    run_examples(FILE, RELEASED[page], COULD_NOT_RUN, workplace, run_cli)


def test_a_page_that_lost_or_reordered_an_example_is_not_skipped():
    page = tokens("README.md")
    assert run_already(page)
    assert not run_already(page[::-1])
    assert not run_already([*page, *RELEASED["docs/papers.md"]])
