import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from support.slow_methods import library_text_embeddings
from support.slow_metrics import InMemory, samples_of, select
from support.tiny_models import METHODS, photo
from unghost import OSP, UnghostError
from unghost.dictionary import default_vocabulary
from unghost.evaluation import ghost_sources, leakage, leakage_study, sources
from unghost.evaluation.bootstrap import correlation

LABELS = ["cat", "dog", "school bus", "pizza"]
WORDS = ["road", "tree", "sofa"]


def embed(built, words):
    texts = [f"a photo of a {word}." for word in words]
    return library_text_embeddings(built.model, built.processor, texts).numpy()


def least_squares(targets, atoms):
    """The coefficients, and the length and direction of what is left."""
    coefficients = np.linalg.lstsq(atoms.T, targets.T, rcond=None)[0].T
    left = targets - coefficients @ atoms
    lengths = np.linalg.norm(left, axis=1, keepdims=True)
    return coefficients, lengths, left / lengths


def test_cosines_follow_from_the_text_embeddings(tiny):
    built = tiny("transformers-siglip")
    result = leakage(built.explainer, [*LABELS, "cat"], osp=OSP(WORDS, max_cosine=None))
    targets = embed(built, LABELS)
    cosines = targets @ targets.T
    after = least_squares(targets, embed(built, WORDS))[2] @ targets.T
    assert result.labels == LABELS
    np.testing.assert_allclose(result.cosines, cosines, atol=1e-5)
    np.testing.assert_allclose(result.after_osp, after, atol=1e-4)

    content = result.to_dict()
    ranked = sorted(zip(*np.triu_indices(4, 1), strict=True), key=lambda pair: -cosines[pair])
    for pair, (i, j) in zip(content["pairs"], ranked, strict=True):
        assert pair["labels"] == [LABELS[i], LABELS[j]]
        assert pair["after_osp"] == pytest.approx([after[i, j], after[j, i]], abs=1e-4)
    nearest = [LABELS[j] for j in np.argsort(-cosines)[:, 1]]
    assert [each["ghosts_on"] for each in content["labels"]] == nearest


def test_a_removed_label_no_longer_leaks(explainer):
    result = leakage(
        explainer, ["cat", "dog"], osp=OSP({"cat": ["dog"], "dog": ["road"]}, max_cosine=None)
    )
    assert result.after_osp[0, 1] == pytest.approx(0, abs=1e-4)
    assert result.after_osp[1, 0].abs() > 0.01


@pytest.mark.parametrize("count", [2, 60])
def test_few_and_many_labels_are_plotted(explainer, tmp_path, count):
    leakage(explainer, [f"$\\bad{{{n}$ 猫" + "a" * (n % 20) for n in range(count)], osp=False).save(
        tmp_path
    )
    assert 600 < Image.open(tmp_path / "leakage.png").width < 3000


def test_the_study_correlates_text_cosines_with_the_ghosts_of_explain(tiny, coco, encoded):
    built, methods = tiny("transformers-siglip"), ["cam", "legrad"]
    study = leakage_study(built.explainer, coco, methods=methods, limit=3)
    assert encoded == [1, 1, 1]
    text = dict(zip(coco.classes, embed(built, coco.classes), strict=True))
    correlations = study.to_dict()["correlations"]
    assert [(c["method"], c["arm"]) for c in correlations] == [
        (method, arm) for method in methods for arm in ("plain", "osp")
    ]
    for each in correlations:
        rows, ghosts = select(study.rows, method=each["method"], arm=each["arm"]), []
        for row in rows:
            sample = coco.load(row["image"])
            assert row["negative"] not in sample.present
            options = {"method": each["method"], "osp": each["arm"] == "osp"}
            ghosts.append(built.explainer.explain(sample.image, row["negative"], **options))
        heat = [float(ghost.grids.mean()) for ghost in ghosts]
        cosines = [text[row["positive"]] @ text[row["negative"]] for row in rows]
        assert [row["ghost"] for row in rows] == pytest.approx(heat, rel=1e-3)
        assert [row["cosine"] for row in rows] == pytest.approx(cosines, abs=1e-5)
        assert each["pairs"] == len(rows) == 3 * 2 * 3
        for name, test in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
            expected = test([r["cosine"] for r in rows], [r["ghost"] for r in rows])
            assert each[name] == pytest.approx(expected.statistic)


def test_p_values_hold_where_pairs_share_images_and_classes():
    rng, ours, naive, real = np.random.default_rng(0), [], [], []
    for _ in range(200):
        groupings = np.repeat(np.arange(40), 10), rng.integers(20, size=400)
        x, y = (sum(rng.normal(size=40)[group] for group in groupings) for _ in range(2))
        ours.append(correlation(x, y, groupings)[1])
        naive.append(stats.pearsonr(x, y).pvalue)
        real.append(correlation(x, x + y, groupings)[1])
    ours, naive, real = (np.mean(np.array(p) < 0.05) for p in (ours, naive, real))
    assert 0 < ours < 0.08
    assert naive > 0.3
    assert real > 0.95
    assert correlation(x, y, [groupings[0] % 2])[1] is None


def test_a_study_of_one_cosine_is_refused(explainer, coco):
    dataset = InMemory(samples_of(coco)[:1], ["cat", "dog", "bus"])
    with pytest.raises(UnghostError, match="too few distinct pairs"):
        leakage_study(explainer, dataset)


@pytest.fixture
def sees_all(monkeypatch):
    """A random model may see none of the candidates."""
    monkeypatch.setattr(sources, "default_vocabulary", lambda: ("cat", "road"))
    monkeypatch.setattr(sources, "SEEN", 0)


@pytest.mark.usefixtures("sees_all")
@pytest.mark.parametrize("kind", ["transformers-siglip", "transformers-clip"])
@pytest.mark.parametrize(
    ("method", "preset"),
    [(m, p) for m in METHODS for p in ("default", "paper") if (m, p) != ("densecam", "paper")],
)
def test_sources_and_remainder_add_up_to_the_plain_map(tiny, kind, method, preset):
    options = {"method": method, "preset": preset, "size": 32, "osp": OSP(WORDS)}
    result = ghost_sources(tiny(kind).explainer, photo(), "cat", **options)
    assert len(result.sources) == 3
    error = (result.sources.sum(0) + result.remainder - result.total).abs().max()
    allowed = 0.05 if method == "chefercam" else 1e-4  # its rollout multiplies rectified layers
    assert error < allowed * result.total.abs().max()
    content = result.to_dict()
    shares = sum(each["share"] for each in content["sources"]) + content["remainder_share"]
    assert shares == pytest.approx(1, abs=allowed)


@pytest.mark.usefixtures("sees_all")
@pytest.mark.parametrize("method", ["cam", "gradcam"])
def test_each_source_is_a_words_own_map_times_its_coefficient(tiny, method):
    built, osp = tiny("transformers-siglip"), OSP({"cat": ["tree", "Cat", "sofa"], "dog": ["ox"]})
    result = ghost_sources(built.explainer, photo(), "cat", method=method, osp=osp)
    words = [word for word, _ in result.removed]
    assert sorted(words) == sorted(WORDS)
    mean = built.explainer.text_space("a photo of a {}.").vocabulary.mean(0, keepdim=True)
    ((common, *weights),), _, _ = least_squares(
        embed(built, ["cat"]), np.r_[mean, embed(built, words)]
    )
    assert [c for _, c in result.removed] == pytest.approx(sorted(weights, reverse=True), abs=1e-3)
    assert result.common_coefficient == pytest.approx(common, abs=1e-3)

    def raw(prompts):
        options = {"method": method, "scale": "raw", "osp": False}
        return built.explainer.explain(photo(), prompts, **options).grids

    signed = torch.cat([result.total[None], result.sources])
    signed = signed / torch.tensor([1, *weights]).float()[:, None, None]
    expected = raw(["cat", *words])
    close = {"rtol": 0, "atol": 1e-3 * float(expected.abs().max())}
    torch.testing.assert_close(
        signed if METHODS[method].signed else signed.relu(), expected, **close
    )
    if METHODS[method].signed:
        torch.testing.assert_close(
            result.common / common, raw(default_vocabulary()).mean(0), **close
        )


def test_the_sources_are_the_words_that_the_model_sees_best(explainer, monkeypatch):
    words = default_vocabulary()
    presence = explainer.explain(photo(), words, osp=False).presence
    values, order = presence.sort(descending=True)
    prompt, *ranked = (words[i] for i in order[:6])

    def named(**options):
        return {word for word, _ in ghost_sources(explainer, photo(), prompt, **options).removed}

    monkeypatch.setattr(sources, "SEEN", float(values[5:7].mean()))
    assert named() == named(osp=False) == set(ranked)
    assert named(osp=OSP(max_atoms=2)) == set(ranked[:2])
    assert named(osp=OSP(max_cosine=1e-6)) == set()


def test_a_blank_image_with_nothing_seen_is_saved(explainer, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SEEN", 2)
    result = ghost_sources(explainer, Image.new("RGB", (900, 1)), "cat")
    result.save(tmp_path)
    assert (result.to_dict()["sources"], result.to_dict()["remainder_share"]) == ([], 0)
    assert np.load(tmp_path / "sources.npz")["sources"].shape[0] == 0
