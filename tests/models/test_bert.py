from statistics import harmonic_mean, mean

import pytest
import torch
import transformers

from support.tiny_scorers import save_tiny_bert
from unghost import UnghostError
from unghost.models.auxiliary.bert import load_bert_scorer


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return load_bert_scorer(save_tiny_bert(tmp_path_factory.mktemp("bert")))


@pytest.mark.parametrize(("name", "layers", "used"), [("own", 2, 2), ("bert-base-uncased", 10, 9)])
def test_matches_the_definition(tmp_path, name, layers, used):
    folder = save_tiny_bert(tmp_path / name, layers)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.BertModel.from_pretrained(folder, num_hidden_layers=used).double()

    @torch.no_grad()
    def matched(text, other):
        own, others = (model(**tokenizer(t, return_tensors="pt"))[0][0] for t in (text, other))
        return mean(max(float(a @ b / a.norm() / b.norm()) for b in others) for a in own[1:-1])

    pairs = [("cat", "a small kitten"), ("hot dog, bun", "pizza"), ("bus", "bus"), ("cat", "x")]
    expected = [harmonic_mean([matched(c, r), matched(r, c)]) for c, r in pairs]
    assert min(expected) < 0.999
    scores = load_bert_scorer(folder).f1(*zip(*pairs, strict=True))
    assert scores == pytest.approx(expected, abs=1e-6)


def test_each_text_is_encoded_once(scorer):
    candidates, rows = [str(n % 40) for n in range(80)], []
    embeddings = scorer._model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, ids, out: rows.append(len(out))):
        scores = scorer.f1(candidates, ["7"] * 80)
    assert sum(rows) == 40
    assert [n for n, score in enumerate(scores) if score > 1 - 1e-6] == [7, 47]


def test_empty_and_long_texts(scorer):
    assert scorer.f1([], []) == []
    assert scorer.f1(["", "cat", " "], ["cat", "", ""]) == [0, 0, 0]
    assert scorer.f1(["a " * 500], ["a " * 62]) == pytest.approx([1], abs=1e-6)


def test_mistakes(scorer, tmp_path):
    with pytest.raises(UnghostError, match="2 candidates and 1 references"):
        scorer.f1(["a", "b"], ["a"])
    with pytest.raises(UnghostError, match="lists of texts"):
        scorer.f1("cat", "dog")
    transformers.BertConfig.from_pretrained(
        save_tiny_bert(tmp_path), num_hidden_layers=3
    ).save_pretrained(tmp_path)
    with pytest.raises(UnghostError, match=r"lacks \d+ weights"):
        load_bert_scorer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "clip"}')
    with pytest.raises(UnghostError, match="use a text encoder"):
        load_bert_scorer(tmp_path)
