import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import pytest
import torch
from PIL import Image

from support.tiny_lvlms import BUILDERS, make_transparent
from support.tiny_models import photo
from unghost import ChatExplainer, UnghostError
from unghost.chat import sight
from unghost.chat.methods import METHODS

IMAGE, ANSWER = photo(0, 84, 56), "It is likely that a brown dog sleeps on the sofa."


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda kind: BUILDERS[kind](tmp_path_factory.mktemp("lvlm")))


@pytest.fixture(scope="module")
def chat(built):
    return ChatExplainer.from_model(*built("smolvlm"))


def assert_same(first, second):
    assert first.grounding == pytest.approx(second.grounding, abs=1e-4)
    if first.grid is not None:
        torch.testing.assert_close(first.grid, second.grid, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", BUILDERS)
def test_every_family_gives_each_phrase_a_map_that_peaks_at_its_grounding(built, kind):
    result = ChatExplainer.from_model(*built(kind)).explain(IMAGE, answer=ANSWER, split=True)
    assert [phrase.text for phrase in result.phrases] == ["brown dog", "sleeps", "sofa"]
    for phrase in result.phrases:
        assert ANSWER[phrase.start : phrase.end] == phrase.text
        assert phrase.map.shape == (IMAGE.height, IMAGE.width)
        assert phrase.grid.min() == 0
        assert float(phrase.grid.max()) == pytest.approx(phrase.grounding, abs=1e-6)
        assert not phrase.grid.requires_grad


@pytest.mark.parametrize(
    ("kind", "split"),
    [("smolvlm", True), ("llava", False), ("qwen3-vl", False), ("gemma3", True)]
    + [(kind, split) for kind in ("onevision", "internvl") for split in (False, True)],
)
@pytest.mark.parametrize("size", [(640, 270), (270, 640)])
def test_a_map_lines_up_with_a_photo_that_is_not_square(built, kind, split, size):
    """A patch of this tower is its own colour, so the map of redness must lie on the red."""
    model, processor = built(kind)
    chat = ChatExplainer.from_model(make_transparent(copy.deepcopy(model)), processor)
    image, box = Image.new("RGB", size, "grey"), (0.5, 0.0, 1.0, 0.5)
    image.paste("red", [int(share * size[i % 2]) for i, share in enumerate(box)])
    seen = chat.view(image, split=split).sight
    patches = seen.inspection.encoded.patches
    grid = seen.patch_map((patches[:, 0] - patches[:, 1])[None])
    quarters = torch.nn.functional.interpolate(grid[None], (8, 8), mode="bilinear")[0, 0]
    assert quarters[:3, 5:].min() > max(quarters[5:].max(), quarters[:, :3].max()) + 0.1


@pytest.mark.parametrize("method", METHODS)
def test_a_phrase_does_not_depend_on_the_others_or_on_the_batch(chat, method):
    whole = chat.explain(IMAGE, answer=ANSWER, method=method)
    alone = chat.explain(IMAGE, answer=ANSWER, method=method, phrases="sofa")
    assert_same(whole.phrase("sofa"), *alone.phrases)
    with mock.patch.object(sight, "_CACHED_TOKENS", 1):
        singly = chat.explain(IMAGE, answer=ANSWER, method=method)
    for pair in zip(whole.phrases, singly.phrases, strict=True):
        assert_same(*pair)
    assert (whole.phrases[0].grid is None) == (method in ("ask", "probability"))


def test_the_score_depends_on_the_words_and_on_the_image(chat):
    cases = [(IMAGE, "a cat"), (IMAGE, "a horse"), (Image.new("RGB", (84, 56), "grey"), "a cat")]
    scores = {round(chat.explain(i, answer=a).phrases[0].grounding, 4) for i, a in cases}
    assert len(scores) == 3


def test_the_image_is_encoded_once(built, chat):
    calls = []
    with built("smolvlm")[0].model.vision_model.register_forward_hook(lambda *_: calls.append(1)):
        chat.explain(IMAGE, answer=ANSWER)
    assert len(calls) == 1


def test_its_own_answer_says_whether_it_was_cut_short(chat):
    short, long = (chat.explain(IMAGE, max_tokens=count) for count in (1, 4))
    assert short.cut_short
    assert not short.given
    assert long.answer.startswith(short.answer)
    assert not chat.explain(IMAGE, answer=ANSWER, max_tokens=1).cut_short


def test_saving_under_the_photos_path(chat, tmp_path):
    saved = chat.explain(IMAGE, answer="A red bus.").save(tmp_path, name=tmp_path / "bus.jpg")
    assert saved == json.loads((tmp_path / "bus.json").read_text("utf-8"))
    assert (saved["image"], saved["phrases"][0]["subject"]) == (str(tmp_path / "bus.jpg"), "bus")


def test_an_answer_with_nothing_to_judge(chat):
    assert chat.explain(IMAGE, answer="That is likely.").phrases == []


def test_named_phrases_are_judged_whatever_they_are(chat):
    result = chat.explain(IMAGE, answer="Likely no DOGS. 一只狗", phrases=["狗", "dog", "likely"])
    assert [phrase.text for phrase in result.phrases] == ["Likely", "DOGS", "狗"]


@pytest.mark.parametrize(
    ("before", "said", "after", "asked"),
    [
        ("दो कुत्ते और एक ", "कुत्ता", " है", "कुत्ता"),  # the two differ in a vowel sign
        ("มีสุนัขอยู่", "ที่นี่", "", "ที่นี่"),
        ("안개 속의 ", "개", "", "개"),
        ("这是", "iPhone", "手机", "iPhone"),
        ("A ", "cafe\u0301", ".", "caf\xe9"),
        ("A C book on ", "C++", ".", "C++"),
        ("For $5, or ", "5%", " off.", "5%"),
        ("I see ", "🐶", " here.", "🐶"),
        ("It is hot. Dog and ", "hot dog", ".", "hot dog"),
        ("Two ", "hotdogs", ".", "hot dog"),
        ("A ", "dog", ".", " Dog."),
    ],
)
def test_a_named_phrase_is_judged_whole_where_it_stands(chat, before, said, after, asked):
    result = chat.explain(IMAGE, answer=before + said + after, phrases=asked, method="ask")
    phrase = result.phrase(asked)
    assert (phrase.start, phrase.text, phrase.claim) == (len(before), said, said)


def test_a_named_phrase_claims_what_it_would_if_found(chat):
    asked = {"question": "What colour is the bus?", "answer": "Red.", "method": "ask"}
    result = chat.explain(IMAGE, **asked, phrases="red")
    assert result.phrase("red").claim == "red bus"
    assert result.phrase("red bus") is result.phrase("red")


def test_the_subject_of_a_named_phrase_is_not_its_owner(chat):
    result = chat.explain(IMAGE, answer="The man's red hat.", phrases="man's red hat", method="ask")
    assert (result.phrases[0].claim, result.phrases[0].subject) == ("man's red hat", "hat")


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(chat, mode):
    expected = chat.explain(IMAGE, answer="a cat")
    with mode():
        assert_same(*chat.explain(IMAGE, answer="a cat").phrases, *expected.phrases)


def test_the_model_is_left_as_it_was(built):
    model, processor = built("smolvlm")
    model = copy.deepcopy(model).train()
    hooks = [len(module._forward_hooks) for module in model.modules()]
    ChatExplainer.from_model(model, processor).explain(IMAGE, answer=ANSWER)
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert hooks == [len(module._forward_hooks) for module in model.modules()]


def test_a_thread_that_ends_takes_nothing_from_one_that_has_begun(built):
    """LLaVA's patches come through hooks, which are removed after each pass."""
    model, processor = built("llava")
    first, second = (ChatExplainer.from_model(model, processor) for _ in range(2))
    expected = first.explain(IMAGE, answer="a cat")
    begun, ended, results = threading.Event(), threading.Event(), []

    def overlap(*_):
        if threading.current_thread() is threading.main_thread():
            results.append(pool.submit(second.explain, IMAGE, answer="a cat"))
            begun.wait(0.3)
        else:
            begun.set()
            ended.wait(10)

    layer = next(x for x in model.model.vision_tower.modules() if isinstance(x, torch.nn.Conv2d))
    with layer.register_forward_hook(overlap), ThreadPoolExecutor(1) as pool:
        first.adapter.encode(IMAGE)
        ended.set()
    assert_same(*results[0].result().phrases, *expected.phrases)


@pytest.mark.parametrize("method", METHODS)
def test_broken_weights_are_an_error_and_no_map(built, method):
    model, processor = built("smolvlm")
    model = copy.deepcopy(model)
    model.model.text_model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(UnghostError, match="NaN"):
        ChatExplainer.from_model(model, processor).explain(IMAGE, answer=ANSWER, method=method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"question": " "}, "question is empty"),
        ({"answer": ["a cat"]}, "must be text"),
        ({"answer": ""}, "answer is empty"),
        ({"question": "a cat <end_of_utterance>"}, "control token"),
        ({"answer": "a category", "phrases": "cat"}, "does not say 'cat'"),
        ({"answer": "दो कुत्ते", "phrases": "कुत्ता"}, "does not say"),
        ({"phrases": []}, "phrases is empty"),
        ({"phrases": 3}, "must be text"),
        ({"method": "lense"}, "Did you mean 'lens'"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"split": "yes"}, "True or False"),
    ],
)
def test_mistakes(chat, options, message):
    with pytest.raises(UnghostError, match=message):
        chat.explain(IMAGE, **options)
