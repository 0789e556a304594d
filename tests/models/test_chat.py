import json
import string

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from unghost import UnghostError
from unghost.models.auxiliary.chat import ChatModel


@pytest.fixture
def folder(tmp_path):
    pieces = ["?", *string.ascii_lowercase, *(f"{n}," for n in range(30))]
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = "q {{ messages[0].content }} a "
    tokenizer.save_pretrained(tmp_path)
    config = transformers.LlamaConfig(
        vocab_size=len(pieces),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=None,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return tmp_path


def reply(folder, seed=0, **options):
    return ChatModel(str(folder), **options).reply("b c", opening="d", max_tokens=20, seed=seed)


def test_replies_are_seeded_and_leave_the_callers_generator_alone(folder):
    state = torch.get_rng_state()
    assert reply(folder) == reply(folder) != reply(folder, seed=1)
    assert reply(folder).endswith(",")  # what the limit cut is dropped
    assert torch.equal(torch.get_rng_state(), state)


def test_pickles_need_consent_and_new_weights_change_the_fingerprint(folder):
    before = ChatModel(str(folder)).fingerprint
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnghostError, match="allow_pickle"):
        reply(folder)
    assert reply(folder, allow_pickle=True)
    assert ChatModel(str(folder)).fingerprint != before


def test_a_models_own_code_is_not_run(folder):
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own}))
    (folder / "own.py").write_text("raise SystemExit")
    with pytest.raises(UnghostError, match="Could not load"):
        reply(folder)


@pytest.mark.parametrize(
    ("file", "message"), [("chat_template.jinja", "chat template"), ("config.json", "config.json")]
)
def test_not_a_chat_model(folder, file, message):
    (folder / file).unlink()
    with pytest.raises(UnghostError, match=message):
        reply(folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer.json"])
def test_an_edited_setting_changes_the_fingerprint_and_a_result_beside_it_does_not(folder, file):
    before = ChatModel(str(folder)).fingerprint
    (folder / "words.json").write_text("{}")
    assert ChatModel(str(folder)).fingerprint == before
    (folder / file).write_text((folder / file).read_text() + " ")
    assert ChatModel(str(folder)).fingerprint != before
