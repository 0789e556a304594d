"""Every family against transformers' own `generate` and forward pass, one prompt at a time."""

import json
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import takewhile
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import skimage.data
import torch
import transformers
from PIL import Image

from support.tiny_lvlms import BUILDERS, library_inputs
from support.tiny_models import photo
from unghost import UnghostError
from unghost.models.base import portable
from unghost.models.lvlm import Question, load_lvlm, wrap_lvlm
from unghost.models.lvlm.decoder import DecoderBatch, KVCache

families = pytest.mark.parametrize("kind", BUILDERS)


def some(*kinds):
    """For what differs only between these."""
    return pytest.mark.parametrize("kind", kinds)


# Squares for LLaVA, which pads the rest. Qwen makes a different number of tokens of each.
SQUARES = [photo(0, 56, 56), photo(1, 112, 112)]
OBLONGS = [photo(0, 84, 56), photo(1, 84, 140)]
ROWS = [
    (0, "Does the image contain a cat? If yes, output cat.", ""),
    (1, "What?", "The image shows a"),
    (None, "What is a café?", ""),
    (0, "Hi", "Yes,"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(kind):
        folder = tmp_path_factory.mktemp("lvlm")
        model, _ = BUILDERS[kind](folder)
        return SimpleNamespace(
            folder=folder,
            model=model,
            # Some releases make a loaded one resize with Pillow, not torchvision.
            processor=transformers.AutoProcessor.from_pretrained(folder),
            lvlm=load_lvlm(folder, device="cpu"),
            images=SQUARES if kind == "llava" else OBLONGS,
        )

    return build


def ask(lvlm, images):
    prefixes = dict(enumerate(lvlm.look(images)))
    return lvlm.read([Question(prefixes.get(image), *rest) for image, *rest in ROWS])


@contextmanager
def library_image(model):
    """What the library's forward pass gives its connector, and what it makes of the image."""
    core, seen = model.model, {}
    names = ("connector", "multi_modal_projector", "visual.merger", "embed_vision")
    connector = next(part for name, part in core.named_modules() if name in names)
    original = core.get_image_features

    def connecting(_, args, named):
        if (given := args[0] if args else named.get("inputs_embeds")) is not None:
            seen["tower"] = given

    def recording(*args, **named):
        output = original(*args, **named)
        made = [output.pooler_output, *getattr(output, "deepstack_features", [])]
        seen["features"] = [x if torch.is_tensor(x) else x[0] for x in made]  # or one per image
        return output

    with (
        mock.patch.object(core, "get_image_features", recording),
        connector.register_forward_pre_hook(connecting, with_kwargs=True),
    ):
        yield seen


@contextmanager
def inputs_of(module):
    seen = []
    with torch.no_grad(), module.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        yield seen


def assert_generated(answer, model, processor, image, text, opening, count, split=False):
    inputs = library_inputs(processor, image, text, opening, split)
    with inputs_of(model.lm_head) as seen:
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    if tokens[-1] in torch.tensor(model.generation_config.eos_token_id):
        tokens.pop()
    assert answer.tokens == tokens
    expected = torch.stack([step[0, -1] for step in seen])[: len(tokens)]
    torch.testing.assert_close(answer.residuals, expected, atol=1e-3, rtol=1e-3)


def assert_same(answers, others):
    for answer, other in zip(answers, others, strict=True):
        assert (answer.tokens, answer.text) == (other.tokens, other.text)
        torch.testing.assert_close(answer.residuals, other.residuals, atol=1e-4, rtol=1e-4)


@families
def test_a_mixed_batch_generates_what_the_library_does_for_each_row(built, kind):
    it = built(kind)
    answers = ask(it.lvlm, it.images).generate(5)
    assert sum(len(answer.tokens) for answer in answers) > 10
    for answer, (index, text, opening) in zip(answers, ROWS, strict=True):
        image = None if index is None else it.images[index]
        assert_generated(answer, it.model, it.processor, image, text, opening, 5)


@some("smolvlm", "llava", "qwen2-vl", "qwen3-vl", "gemma3", "gemma3n", "onevision", "internvl")
def test_forced_answers_match_a_forward_pass_over_the_whole_reply(built, kind):
    it = built(kind)
    forced = [("Yes, the image contains a", "cat"), ("red", "café 猫"), ("", "No-cat"), ("", "dog")]
    answers = ask(it.lvlm, it.images).force(forced)
    for answer, (index, text, opening), said in zip(answers, ROWS, forced, strict=True):
        image = None if index is None else it.images[index]
        inputs = library_inputs(it.processor, image, text, " ".join(filter(None, [opening, *said])))
        with inputs_of(it.model.lm_head) as seen:
            logits = it.model(**inputs).logits
        span = slice(-len(answer.tokens) - 1, -1)
        assert answer.text.lstrip() == "".join(answer.pieces).lstrip() == said[1]
        assert answer.tokens == inputs["input_ids"][0, -len(answer.tokens) :].tolist()
        assert len(answer.pieces) == len(answer.tokens)
        torch.testing.assert_close(answer.residuals, seen[0][0, span], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            it.lvlm.logits(answer.residuals), logits[0, span], atol=1e-4, rtol=1e-4
        )
    assert answers[0].pieces == [" cat"]
    assert answers[1].pieces[-3:] == ["", "", "猫"]


@some(*(kind for kind in BUILDERS if kind not in ("llava", "gemma3n")))
def test_split_images_generate_what_the_library_does(built, kind):
    it = built(kind)
    # Qwen's one picture must be large to show that it is left so. OneVision shrinks the first.
    images = [photo(0, 800, 700)] if "qwen" in kind else [photo(0, 700, 520), photo(1, 260, 700)]
    encoded = [it.lvlm.encode(image, split=True) for image in images]
    assert len(encoded[0].features) > len(it.lvlm.encode(images[0]).features)
    answers = it.lvlm.read([Question(it.lvlm.prefix(x), "What?") for x in encoded]).generate(3)
    for answer, image in zip(answers, images, strict=True):
        assert answer.tokens
        assert_generated(answer, it.model, it.processor, image, "What?", "", 3, split=True)


@some("llava", "gemma3n")
def test_a_family_that_cannot_split_sees_the_whole_photo(built, kind):
    split, whole = (built(kind).lvlm.encode(photo(0, 700, 260), split=x) for x in (True, False))
    assert torch.equal(split.features, whole.features)


@some("smolvlm", "qwen3-vl", "gemma3", "onevision", "internvl")
def test_split_images_of_unequal_length_share_a_batch(built, kind):
    lvlm = built(kind).lvlm
    images = [lvlm.encode(image, split=True) for image in (photo(0, 64, 64), photo(1, 520, 260))]
    assert len(images[0].ids) != len(images[1].ids)
    with lvlm._family.running():
        together = DecoderBatch(lvlm._family, [KVCache()] * 2).see(images)
        for image, row in zip(images, together, strict=True):
            (alone,) = DecoderBatch(lvlm._family, [KVCache()]).see([image])
            torch.testing.assert_close(row[: len(alone)], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("split", [False, True])
@families
def test_features_logits_and_gradients_are_the_librarys(built, kind, split):
    """Two rows read on from one prefix. The library reads each whole, from its pixels."""
    it, texts = built(kind), ["What is in the image?", "Hi"]
    image = photo(0, 520, 260) if split and kind == "gemma3" else it.images[1]
    family, encoded = it.lvlm._family, it.lvlm.encode(image, split=split)
    patches, deepstack = (x.clone().requires_grad_() for x in (encoded.patches, encoded.deepstack))
    features = family.connect(encoded, patches)
    batch = DecoderBatch(family, [KVCache()])
    batch.see([replace(encoded, features=features, deepstack=deepstack)])
    rows = [it.lvlm._template.tokens(Question(it.lvlm.prefix(encoded), text)) for text in texts]
    outputs = DecoderBatch(family, batch.caches([len(encoded.ids)]) * 2).read(rows)

    for text, row, output in zip(texts, rows, outputs, strict=True):
        inputs = library_inputs(it.processor, image, text, "", split)
        assert inputs["input_ids"][0].tolist() == encoded.ids + row
        with library_image(it.model) as seen:
            expected = it.model(**inputs).logits[0, -1]
        logits = it.lvlm.logits(output[len(row) - 1])
        close = {"atol": 1e-4, "rtol": 1e-3}
        torch.testing.assert_close(logits, expected, **close)
        for own in (features, encoded.features):
            torch.testing.assert_close(own, seen["features"][0].flatten(0, -2), **close)

        leaves = [features, patches, deepstack]
        ours = torch.autograd.grad(logits[7], leaves, retain_graph=True, materialize_grads=True)
        to_tower, to_features, *to_deepstack = torch.autograd.grad(
            expected[7], [seen["tower"], *seen["features"]]
        )
        assert ours[0].abs().max() > 1e-3
        torch.testing.assert_close(ours[0], to_features.flatten(0, -2), **close)
        torch.testing.assert_close(list(ours[2]), to_deepstack, **close)
        # The library has the same numbers in another shape, and Qwen2.5-VL in another order.
        scale = patches.shape[-1] ** 0.5 if kind == "gemma3n" else 1
        sorted_ours, sorted_theirs = (x.flatten().sort()[0] for x in (ours[1], to_tower * scale))
        torch.testing.assert_close(sorted_ours, sorted_theirs, **close)


@some("smolvlm", "qwen2-vl", "gemma3", "gemma3n")
def test_stopped_rows_leave_the_batch_and_the_prefill_is_reusable(built, kind):
    it = built(kind)
    dialogue = ask(it.lvlm, it.images)
    whole = dialogue.generate(4)
    dialogue.force([("a", "cat")] * 4)
    heard = [[] for _ in ROWS]

    def stop(row, text):
        heard[row].append(text)
        return len(heard[row]) == [1, 4, 2, 3][row]

    with inputs_of(it.lvlm._model.lm_head) as seen:
        cut = dialogue.generate(4, stop)
    assert [len(step) for step in seen] == [4, 3, 2, 1]
    for short, long, count, texts in zip(cut, whole, [1, 4, 2, 3], heard, strict=True):
        assert (short.tokens, short.text) == (long.tokens[:count], texts[-1])
        torch.testing.assert_close(short.residuals, long.residuals[:count], atol=1e-4, rtol=1e-4)


@families
def test_images_batched_as_on_an_accelerator_give_the_same_answers(built, kind, monkeypatch):
    it = built(kind)
    alone = ask(it.lvlm, it.images).generate(2)
    monkeypatch.setattr("unghost.models.lvlm.model._images_at_once", lambda device: 2)
    assert_same(ask(it.lvlm, it.images).generate(2), alone)


@some("smolvlm", "llava", "qwen2-vl", "qwen2.5-vl", "gemma3n", "onevision")
def test_images_of_any_size_and_mode_make_a_bounded_prefix(built, kind):
    sizes = [(1, 1), (3, 40), (40, 3), (5000, 1), (1, 300), (1200, 900)]
    images = [photo(0, *size) for size in sizes] + [photo().convert(mode) for mode in "LP"]
    lengths = [len(prefix.cache) for prefix in built(kind).lvlm.look(images)]
    assert len(lengths) == len(images)
    assert max(lengths) < 560


def test_llava_sees_the_sides_of_a_wide_image(built):
    lvlm, plain, marked = built("llava").lvlm, photo(0, 128, 32), photo(0, 128, 32)
    marked.paste("red", (0, 0, 24, 32))
    questions = [Question(prefix, "What?") for prefix in lvlm.look([plain, marked])]
    first, second = lvlm.read(questions).force([("", "cat")] * 2)
    assert (first.residuals - second.residuals).abs().max() > 0.01


@families
def test_the_users_model_is_left_as_it_was(built, kind):
    it = built(kind)
    model = transformers.AutoModelForImageTextToText.from_pretrained(it.folder).train()

    def state():
        parts = [(set(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()]
        weights = [(weight.requires_grad, weight.grad) for weight in model.parameters()]
        return parts, weights, getattr(model.model, "rope_deltas", None), model.config.to_dict()

    before = state()
    lvlm = wrap_lvlm(model, it.processor)
    answers = ask(lvlm, it.images).generate(2)
    lvlm.logits(answers[0].residuals.clone().requires_grad_()).sum().backward()
    assert state() == before
    assert_same(answers, ask(it.lvlm, it.images).generate(2))


@families
def test_half_precision_keeps_the_fingerprint_and_nearly_the_residuals(built, kind):
    it = built(kind)
    half = load_lvlm(it.folder, device="cpu", dtype="bfloat16")
    assert (
        half.fingerprint()
        == it.lvlm.fingerprint()
        == wrap_lvlm(it.model, it.processor).fingerprint()
    )
    ours, full = (ask(m, it.images).force([("a", "cat")] * 4)[0] for m in (half, it.lvlm))
    assert ours.residuals.dtype == half.logits(ours.residuals).dtype == torch.float32
    assert torch.cosine_similarity(ours.residuals, full.residuals).min() > 0.98


def test_a_worker_loads_a_named_model_as_it_was_loaded_here(built):
    it = built("smolvlm")
    half = load_lvlm(it.folder, device="cpu", dtype="bfloat16")
    again = portable(half).load()
    assert again is not half
    assert_same(ask(again, it.images).generate(2), ask(half, it.images).generate(2))
    own = wrap_lvlm(it.model, it.processor)
    assert portable(own).load() is own


def test_other_weights_have_another_fingerprint(built):
    it = built("smolvlm")
    model = transformers.AutoModelForImageTextToText.from_pretrained(it.folder)
    weight = model.model.text_model.layers[1].self_attn.q_proj.weight
    weight.data = weight + 0.02 * torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    assert wrap_lvlm(model, it.processor).fingerprint() != it.lvlm.fingerprint()


def test_the_gradient_of_a_logit_is_its_row_of_the_head(built):
    it = built("smolvlm")
    residual = torch.ones(it.lvlm.width, requires_grad=True)
    it.lvlm.logits(residual)[7].backward()
    torch.testing.assert_close(residual.grad, it.model.lm_head.weight[7])


@some("smolvlm", "llava", "qwen2-vl", "gemma3n")
def test_token_text_keeps_the_space_and_hides_special_tokens(built, kind):
    it = built(kind)
    tokenizer = it.processor.tokenizer
    tokens = [*tokenizer.encode("a cat.")[-2:], tokenizer.eos_token_id, len(tokenizer) + 1]
    texts = [it.lvlm.token_text(token) for token in tokens]
    assert "".join(texts[:2]).endswith(" cat.")
    assert texts[2:] == ["", ""]


def test_the_end_of_the_turn_ends_an_answer_and_is_no_part_of_it(built):
    it = built("smolvlm")
    model = transformers.AutoModelForImageTextToText.from_pretrained(it.folder)
    whole = [answer.tokens for answer in ask(it.lvlm, it.images).generate(6)]
    model.generation_config.eos_token_id = ends = [whole[0][0], whole[2][3]]
    answers = ask(wrap_lvlm(model, it.processor), it.images).generate(6)
    expected = [list(takewhile(lambda token: token not in ends, tokens)) for tokens in whole]
    assert [answer.tokens for answer in answers] == expected
    assert (answers[0].text, answers[0].residuals.shape) == ("", (0, 32))
    assert 0 < len(answers[2].residuals) <= 3


def test_nothing_asked_gives_nothing(built):
    lvlm = built("smolvlm").lvlm
    assert lvlm.look([]) == lvlm.read([]).generate(1) == lvlm.read([]).force([]) == []
    (answer,) = lvlm.read([Question(None, "")]).force([("", "")])
    assert answer.residuals.shape == (0, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.read([Question(None, "an <image>")]), "'<image>' is a control token"),
        (lambda m: m.read([Question(None, "a", "<pad>")]), "'<pad>' is a control token"),
        (lambda m: m.read([Question(None, "a")]).force([("", "<image>")]), "control token"),
        (lambda m: m.read([Question(None, "caf\udce9")]), "UTF-8"),
        (lambda m: m.read([Question(None, "a", None)]), "not NoneType"),
        (lambda m: m.read([Question(None, "z" * 2000)]), "reads 1024"),
        (lambda m: m.read([Question(photo(), "a")]), "needs a prefix"),
        (lambda m: m.read([Question(None, "a")]).force([]), "1 questions and 0 answers"),
        (lambda m: m.read([Question(None, "a")]).generate(0), "max_tokens"),
        (lambda m: m.logits(torch.ones(2, 5)), "width 32"),
    ],
)
def test_bad_input_is_refused(built, call, message):
    with pytest.raises(UnghostError, match=message):
        call(built("smolvlm").lvlm)


def test_the_wrong_kind_of_model_or_processor_is_refused(built, model_folder):
    it = built("smolvlm")
    with pytest.raises(UnghostError, match="of type 'siglip': use a Qwen2-VL"):
        load_lvlm(model_folder)
    with pytest.raises(UnghostError, match="whole processor"):
        wrap_lvlm(it.model, it.processor.tokenizer)
    with pytest.raises(UnghostError, match="no output head"):
        wrap_lvlm(it.model.model, it.processor)


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"model_type": "internvl_chat"}, "InternVL3-1B-hf"),
        ({"model_type": "llava", "mm_vision_tower": "siglip"}, "llava-hf/"),
        ({"model_type": "gemma3_text"}, "text only.*4B"),
    ],
)
def test_a_familys_unusable_checkpoint_names_one_to_use(config, remedy, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnghostError, match=remedy):
        load_lvlm(tmp_path)


def test_a_model_that_must_think_first_is_refused(built):
    """Its reasoning would be taken for its answer, and a given answer for its reasoning."""
    it = built("qwen3-vl")
    processor = transformers.AutoProcessor.from_pretrained(it.folder)
    processor.chat_template += "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    with pytest.raises(UnghostError, match="Instruct"):
        wrap_lvlm(it.model, processor)


def test_incomplete_or_pickled_weights_are_refused(built, tmp_path):
    it = built("smolvlm")
    file = shutil.copytree(it.folder, tmp_path / "model") / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    torch.save(weights, file.with_name("pytorch_model.bin"))
    del weights["lm_head.weight"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(UnghostError, match="lacks 1 weights"):
        load_lvlm(file.parent)
    file.unlink()
    with pytest.raises(UnghostError, match="allow_pickle"):
        load_lvlm(file.parent)
    assert load_lvlm(file.parent, allow_pickle=True).fingerprint() == it.lvlm.fingerprint()


def test_a_missing_package_names_the_extra(built, monkeypatch):
    folder = built("smolvlm2").folder
    monkeypatch.setitem(sys.modules, "num2words", None)
    with pytest.raises(UnghostError, match=r"num2words.*\[lvlm\]"):
        load_lvlm(folder)


@pytest.mark.weights
def test_trained_smolvlm_answers_as_the_library_does():
    lvlm = load_lvlm("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu")
    image = Image.fromarray(skimage.data.chelsea())
    said = "What is in the image?", "The image shows a"
    (prefix,) = lvlm.look([image])
    answer, _ = lvlm.read([Question(prefix, *said), Question(None, "Hi")]).generate(4)
    assert "cat" in answer.text
    assert_generated(answer, lvlm._model, lvlm._family.processor, image, *said, 4)


@pytest.mark.weights
def test_trained_smolvlm_answers_on_a_split_photo_as_the_library_does():
    lvlm = load_lvlm("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu")
    processor = lvlm._family.processor
    processor.image_processor.size = {"longest_edge": 1024}
    image = Image.fromarray(skimage.data.chelsea()[40:260])
    encoded = lvlm.encode(image, split=True)
    assert [tile.box for tile in encoded.tiles] == [(0, 0, 0.5, 1), (0.5, 0, 1, 1), (0, 0, 1, 1)]
    said = "What is in the image?", "The image shows a"
    (answer,) = lvlm.read([Question(lvlm.prefix(encoded), *said)]).generate(6)
    assert "cat" in answer.text
    assert_generated(answer, lvlm._model, processor, image, *said, 6, split=True)
