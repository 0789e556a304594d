"""What puts a prompt out and what lights it, in images whose scores are chosen."""

import pytest
import torch

from support.planted import ALL, LEFT, RIGHT, World
from support.tiny_models import photo
from unghost import OSP, UnghostWarning
from unghost.attribution import presence
from unghost.attribution.presence import CUT
from unghost.dictionary import default_vocabulary
from unghost.dictionary.distractors import assemble

HIGH, HIGHER = 14, 19
SEEN, NOT_THERE = (True, None), (False, None)


@pytest.fixture
def world(tiny):
    return World(tiny("transformers-siglip").explainer.adapter, alike=("sheep", "dog"))


@pytest.mark.parametrize(
    ("prompt", "rival"),
    [("sheep", "dog"), ("black stork", "white stork"), ("red car", "blue car"), ("man", "woman")],
)
def test_a_rival_that_leads_puts_a_prompt_out_and_is_named(world, prompt, rival):
    def verdict(scores):
        return world.verdict(prompt, world.image((LEFT, scores)))

    assert verdict({prompt: HIGH, rival: HIGHER}) == (False, rival)
    assert verdict({prompt: HIGHER, rival: HIGH}) == SEEN
    assert verdict({prompt: HIGH, rival: HIGH + 0.05}) == SEEN
    assert verdict({prompt: HIGH, "kitchen": HIGHER}) == SEEN  # it leads as far, but is no rival
    assert verdict({prompt: 0, rival: HIGHER}) == NOT_THERE  # there was no ghost to explain


def test_a_specialists_word_is_held_to_the_letter_and_an_everyday_one_is_not(world):
    def least_lead(prompt, rival, distractors=()):
        def is_out(lead):
            image = world.image((ALL, {prompt: HIGH, rival: HIGH + lead}))
            return not world.verdict(prompt, image, *distractors)[0]

        return next(lead for lead in (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4) if is_out(lead))

    strict = least_lead("black stork", "marabou")
    assert least_lead("violin", "cello") > strict
    assert least_lead("black stork", "marabou", [["white stork"]]) > strict
    assert least_lead("black stork", "marabou", [["sofa"]]) == strict


def test_a_faint_prompts_rival_is_named_only_if_it_is_there(world):
    def verdict(own, rival):
        return world.verdict(
            "black stork", world.image((ALL, {"black stork": own, "white stork": rival}))
        )

    faint = presence._GHOST + 0.2
    assert verdict(faint, presence._THERE + 0.5) == (False, "white stork")
    assert verdict(faint, presence._THERE - 0.3) == verdict(faint - 0.5, HIGH) == NOT_THERE


def test_a_prompt_must_stand_out(world):
    for score, verdict in ((CUT - 0.5, NOT_THERE), (CUT + 1.5, SEEN)):
        assert world.verdict("sheep", world.image((ALL, {"sheep": score}))) == verdict


def test_a_rival_elsewhere_does_not_put_a_prompt_out(world):
    things = (LEFT, {"sheep": HIGH}), (RIGHT, {"dog": HIGHER})
    image = world.image(*things, view={"dog": HIGHER})
    assert world.verdict("sheep", image) == world.verdict("dog", image) == SEEN


def test_the_view_decides_what_its_subject_is(world):
    image = world.image(
        (ALL, {"black stork": 5}), view={"black stork": HIGH, "white stork": HIGHER}
    )
    assert world.verdict("black stork", image) == (False, "white stork")


@pytest.mark.parametrize(
    ("broad", "kind"), [("person", "man"), ("animal", "dog"), ("birds", "owl")]
)
def test_a_kind_lights_a_broad_word_and_not_the_reverse(world, broad, kind):
    assert world.verdict(broad, world.image((LEFT, {kind: HIGH}))) == SEEN
    assert world.verdict(broad, world.image((LEFT, {"kitchen": HIGH}))) == NOT_THERE
    assert world.verdict(kind, world.image((LEFT, {broad: HIGH}))) == NOT_THERE


def test_a_kind_does_not_vouch_for_a_claim_about_it(world):
    assert world.verdict("red animal", world.image((LEFT, {"dog": HIGH}))) == NOT_THERE


def test_a_body_helps_a_faint_part_but_does_not_light_it(world):
    def verdict(**scores):
        return world.verdict("arm", world.image((ALL, scores)))

    assert verdict(arm=CUT) == verdict(arm=0, man=HIGH) == NOT_THERE
    assert verdict(arm=CUT, man=4) == SEEN


@pytest.mark.parametrize("form", [list, lambda words: {"sheep": words, "bus": ["car"]}])
def test_a_users_distractor_is_a_rival(world, form):
    image = world.image((LEFT, {"sheep": HIGH, "kitchen": HIGH + 2, "zzyzx": HIGH + 1.5}))
    assert world.verdict("sheep", image) == world.verdict("sheep", image, form(["sofa"])) == SEEN
    for word in ("kitchen", "zzyzx"):
        assert world.verdict("sheep", image, form(["sofa", word])) == (False, word)


def test_a_mappings_words_are_rivals_of_their_own_prompt_only(world):
    image = world.image((LEFT, {"sheep": HIGH, "kitchen": HIGH + 2}))
    assert world.verdict("sheep", image, {"sheep": ["sofa"], "bus": ["kitchen"]}) == SEEN


@pytest.mark.parametrize(
    ("prompt", "word"),
    [("couch", "sofa"), ("dog", "beagle"), ("dog", "animal"), ("dog", "Dog"), ("car", "wheel")],
)
def test_a_synonym_kind_broader_word_or_part_is_no_rival(world, prompt, word):
    image = world.image((LEFT, {prompt: HIGH, word: HIGHER}))
    assert world.verdict(prompt, image, [word, "kitchen"]) == SEEN


def test_only_a_generated_dictionary_is_filtered_by_cosine(tiny):
    explainer = tiny("open_clip-clip").explainer
    space = explainer.text_space("a photo of a {}.")
    second = (space.vocabulary @ space.embed(["sheep"])[0]).argsort()[-2]
    near = default_vocabulary()[second]

    def explain(dictionary):
        return explainer.explain(photo(), "sheep", osp=OSP(dictionary))

    listed, mapped = explain([near]), explain({"sheep": [near]})
    assert [word for word, _ in mapped.removed[0]] == [near]
    torch.testing.assert_close(mapped.grids / mapped.presence, listed.grids / listed.presence)
    assert (mapped.presence, mapped.rivals) == (listed.presence, listed.rivals)
    with pytest.warns(UnghostWarning, match="filtered out every distractor"):
        assert explain(assemble("wordnet", {}, {"sheep": [near]})).removed == [[]]
