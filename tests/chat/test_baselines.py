"""Each baseline against the library's own forward pass and float64 algebra."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support.tiny_lvlms import BUILDERS, library_inputs
from support.tiny_models import photo
from unghost import ChatExplainer
from unghost.chat.baselines import rank_gaussian

IMAGE, QUESTION, ANSWER = photo(3, 56, 56), "What is it?", "The image shows a cat on a sofa."
kinds = pytest.mark.parametrize("kind", ["smolvlm", "llava", "qwen3-vl", "gemma3"])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(kind):
        model, processor = BUILDERS[kind](tmp_path_factory.mktemp("lvlm"))

        def forward(question, reply):
            inputs = library_inputs(processor, IMAGE, question, reply)
            with torch.no_grad():
                return inputs["input_ids"][0], model(**inputs).logits[0].double()

        ids, logits = forward(QUESTION, ANSWER)
        first, last = (len(forward(QUESTION, ANSWER[:end])[0]) for end in (17, 21))
        first += processor.tokenizer.decode(ids[first]).strip() == ""  # a lone space
        assert processor.tokenizer.decode(ids[first:last]).strip() == "cat"
        return SimpleNamespace(
            chat=ChatExplainer.from_model(model, processor),
            forward=forward,
            ids=ids,
            logits=logits,
            cat=range(first, last),
            slots=(ids == model.config.image_token_id).nonzero()[:, 0],
        )

    return build


def cat(it, method):
    return it.chat.explain(IMAGE, QUESTION, answer=ANSWER, method=method).phrase("cat")


def assert_stretched(phrase, cells):
    side = round(cells.numel() ** 0.5)
    grid = F.interpolate(cells.view(1, 1, side, side), phrase.grid.shape, mode="bilinear")[0, 0]
    expected = (grid - grid.min()) / (grid.max() - grid.min()) * phrase.grounding
    torch.testing.assert_close(phrase.grid, expected.float(), atol=2e-3, rtol=0)
    return grid


@kinds
def test_probability_is_the_product_over_the_phrases_tokens(built, kind):
    it = built(kind)
    expected = np.prod([it.logits[i - 1].softmax(0)[it.ids[i]] for i in it.cat])
    assert cat(it, "probability").grounding == pytest.approx(expected, rel=1e-2, abs=0)


@kinds
def test_ask_weighs_yes_against_no(built, kind):
    it, question = built(kind), "Is there a cat in the image?"
    turns = {word: it.forward(question, word) for word in ("Yes", "No", "yes", "no")}

    def fork(first, second):
        (a, logits), (b, _) = turns[first], turns[second]
        at = next(i for i in range(len(a)) if a[i] != b[i])
        return at, logits[at - 1].softmax(0)[[int(a[at]), int(b[at])]]

    (at, capital), (lower_at, lower) = fork("Yes", "No"), fork("yes", "no")
    same_start = torch.equal(turns["Yes"][0][:at], turns["yes"][0][:lower_at])
    yes, no = capital + lower * same_start
    assert cat(it, "ask").grounding == pytest.approx(float(yes / (yes + no)), abs=1e-3)


@kinds
def test_the_lens_is_the_words_standard_score_at_each_image_token(built, kind):
    it = built(kind)
    logits = it.logits[it.slots]
    scores = (logits[:, it.ids[it.cat]].mean(1) - logits.mean(1)) / logits.std(1)
    phrase, peak = cat(it, "lens"), float(scores.max())
    assert_stretched(phrase, scores)
    assert phrase.grounding == pytest.approx(0.5 + peak / (1 + abs(peak)) / 2, abs=1e-3)


def slow_rank_gaussian(grid):
    padded, filtered = np.pad(grid, 1, "reflect"), np.zeros_like(grid)
    for row, column in np.ndindex(grid.shape):
        window = np.sort(padded[row : row + 3, column : column + 3], None)
        if window.std() == 0:
            filtered[row, column] = window[4]
        else:
            weights = np.exp(-((np.arange(9) - 4) ** 2) / (2 * (window.std() / window.mean()) ** 2))
            filtered[row, column] = window @ weights / weights.sum()
    return filtered


def test_the_rank_gaussian_filter():
    grids = np.random.RandomState(0).randn(4, 5, 7).clip(0)
    grids[1, :3], grids[2] = 0, 2
    expected = np.stack([slow_rank_gaussian(grid) for grid in grids])
    np.testing.assert_allclose(rank_gaussian(torch.tensor(grids).float()), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["llava", "qwen3-vl"])  # with more tokens than the filter
def test_tam_takes_out_what_the_earlier_words_explain(built, kind):
    it = built(kind)
    ids, active, maps = it.ids.numpy(), it.logits.relu().numpy(), []
    on_image, side = active[it.slots], round(len(it.slots) ** 0.5)
    for i in it.cat:
        earlier = [j for j in range(int(it.slots[-1]) + 1, i) if ids[j] != ids[i]]
        context = sum(active[j, ids[i]] * on_image[:, ids[j]] for j in earlier)
        own = on_image[:, ids[i]]
        share = np.linalg.lstsq(context[:, None], own, rcond=None)[0]
        maps.append(slow_rank_gaussian((own - share * context).clip(0).reshape(side, side)))
    assert_stretched(cat(it, "tam"), torch.tensor(np.mean(maps, 0)))
