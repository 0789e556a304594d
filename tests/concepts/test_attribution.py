import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from support.scripted_lvlm import DIRECTIONS, NAMES, TOKENS, Misnaming, ScriptedLVLM, scene
from unghost import UnghostError, concepts
from unghost.concepts.attribution import Attributor
from unghost.concepts.contrast import contrasted
from unghost.concepts.controls import _Tally
from unghost.models.lvlm import Answer


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", NAMES)
def test_an_image_or_a_text_is_attributed_to_its_subject(found, name):
    for result in (found.explain(scene(77, name)), found.explain(text=f"What is a {name}?")):
        assert result.concept == result.ranking[0][0] == name


def test_tokens_and_phrases_have_their_own_scores(bases):
    result = bases.explain(scene(77, "cat", "dog"))
    assert result.answer == "The image shows a cat and a dog."
    planted = [[float(token == f" {name}") for name in NAMES] for token in result.tokens]
    torch.testing.assert_close(result.token_scores, torch.tensor(planted), atol=0.1, rtol=0)
    assert [(text, own[0][0]) for text, own in result.phrases] == [("cat", "cat"), ("dog", "dog")]
    given = bases.explain(scene(77, "cat", "dog"), answer="A bus dog, and a catalogue")
    assert dict(given.phrase("Bus dog")) == pytest.approx({"cat": 0, "dog": 1, "bus": 0}, abs=0.1)
    with pytest.raises(UnghostError, match="'cat' is not in the answer"):
        given.phrase("cat")


@pytest.mark.parametrize("shown", ["cat", "bus", None])
@pytest.mark.parametrize("said", ["cat", "bus", "wall"])
def test_a_concept_fits_only_what_is_both_shown_and_said(found, shown, said):
    result = found.explain(scene(77, shown), answer=f"a {said}")
    expected, content = said if said == shown else None, result.to_dict()
    assert result.concept == result.concept_of(said) == expected
    assert content["concept"] == content["phrases"][0]["concept"] == expected
    assert ("no concept fits" in repr(result)) == (expected is None)


def test_a_contrast_also_learns_what_comes_with_a_concept(found):
    """Two of the three images with a dog are mainly of a cat, and none with a bus is."""
    scores = dict(found.explain(scene(77, "cat")).ranking)
    assert scores["cat"] > 4 * scores["dog"] > 4 * scores["bus"] + 0.2


def test_a_word_that_the_model_did_not_predict_gets_no_concept(bases, monkeypatch):
    """As in a real model, the residual before a word is the same whatever the word is."""
    cat = bases.explain(scene(77, "cat"), answer="cat")
    dialogue = type(bases.model().read([]))
    force = dialogue.force

    def as_for_a_cat(self, answers):
        (said,), (predicted,) = force(self, answers), force(self, [("", "cat")])
        said.residuals.copy_(predicted.residuals)
        return [said]

    monkeypatch.setattr(dialogue, "force", as_for_a_cat)
    assert (cat.concept, bases.explain(scene(77, "cat"), answer="dog").concept) == ("cat", None)


def test_a_word_belongs_to_the_concept_that_predicts_it_best():
    cat, dog = DIRECTIONS["cat"], DIRECTIONS["dog"]
    doggish = F.normalize(dog + 0.7 * cat, dim=0)
    said = Answer(" cat", [TOKENS.index("cat")], [" cat"], dog[None])
    alone = Attributor(ScriptedLVLM(), doggish[None]).of_text(said)
    beside = Attributor(ScriptedLVLM(), torch.stack([doggish, cat])).of_text(said)
    assert alone.item() == pytest.approx(1 / 1.49**0.5)
    assert beside.max() < 1e-6


@pytest.mark.parametrize("shown", ["dog", None])
def test_a_name_from_the_question_fits_only_if_it_is_shown(found, shown):
    result = found.explain(scene(77, shown), "What is the dog doing?", answer="A dog")
    assert result.concept == shown


def test_an_image_of_no_concept_says_so_and_draws(found):
    result = found.explain(scene(77))
    assert (result.concept, len(result.ranking)) == (None, len(NAMES))
    assert result.png().startswith(b"\x89PNG")


def test_the_crops_teach_a_vector_what_its_name_cannot(scenes):
    for contrast, expected in ((True, list(NAMES)), (False, [None] * 3)):
        made = concepts.discover(scenes, Misnaming(), concepts=NAMES, contrast=contrast)
        assert [made.explain(scene(77, name)).concept for name in NAMES] == expected


@pytest.mark.parametrize("crops", [5, 40])
@pytest.mark.parametrize("shift", [0, 0.6])
def test_the_contrast_is_a_ridge_regression_from_its_start(crops, shift):
    start, present = F.normalize(normal(16), dim=0), torch.arange(crops) < 3
    rows = 0.1 * normal(crops, 16, seed=1) + shift * present[:, None] * start
    scores = (rows @ start).double()
    targets = present * max(0.3, scores[present].mean())
    step = Ridge(alpha=1, fit_intercept=False).fit(rows.double(), targets - scores).coef_
    expected = F.normalize(start + torch.tensor(step), dim=0).float()
    torch.testing.assert_close(contrasted(start, rows, present), expected)


def test_top_one_and_auroc_are_scikit_learns():
    """Subject 0 has two vectors, and subject 3 has none."""
    vectors, truth = F.normalize(normal(4, 6), dim=1), torch.arange(40) % 4
    added = F.normalize(normal(40, 6, seed=1) + vectors[(truth + 1) % 4], dim=1)
    tally = _Tally(vectors, [0, 0, 1, 2], 4)
    for row, subject in zip(added, truth.tolist(), strict=True):
        tally.add(-row, row, subject)
    each = added @ vectors.T
    scores = torch.stack([each[:, :2].amax(1), each[:, 2], each[:, 3], -torch.ones(40)], 1)
    figures = tally.per_image()
    assert figures["top1"].tolist() == (scores.argmax(1) == truth).tolist()
    assert figures["plain_top1"].mean() < figures["top1"].mean()
    auroc = roc_auc_score(F.one_hot(truth).flatten(), scores.flatten())
    assert figures["auroc"].mean() == pytest.approx(auroc, abs=1e-3)
