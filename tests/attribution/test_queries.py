"""Pictures and vectors as prompts."""

import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import unghost
from support import tiny_diffusion
from support.planted import LEFT, RIGHT, WIDTH, World
from support.slow_methods import Slow, library_text_embeddings
from support.tiny_models import photo, pixels
from unghost import OSP, Query, UnghostError, evaluation
from unghost.attribution import competition

CROP, IMAGE = photo(7, 20, 24), photo(1)
PROBE = np.random.default_rng(0).normal(size=32)


@pytest.fixture
def built(tiny):
    return tiny("transformers-siglip")


@pytest.fixture
def explainer(built):
    return built.explainer


def mine(crop=CROP):
    return Query.from_image(crop, name="my_mug")


def probe(vector=PROBE):
    return Query.from_vector(vector, name="probe")


def slow(built, image):
    return Slow(built.model, pixels(built.explainer, image, (32, 32)), (4, 4))


def embedding(built, image):
    return F.normalize(slow(built, image).embedding.detach(), dim=0)


@pytest.mark.parametrize("method", ["cam", "gradcam", "legrad"])
def test_plain_maps_and_cosines_are_those_of_the_librarys_own_embeddings(built, method):
    vectors = [embedding(built, CROP), F.normalize(torch.tensor(PROBE), dim=0)]
    result = built.explainer.explain(
        IMAGE, [mine(), probe(1e200 * PROBE)], method=method, osp=False, scale="raw"
    )
    assert result.prompts == result.texts == ["my_mug", "probe"]
    reference = slow(built, IMAGE)
    for grid, cosine, vector in zip(result.grids, result.similarity, vectors, strict=True):
        expected = getattr(reference, method)(vector, paper=False).float()
        torch.testing.assert_close(grid, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        assert cosine == pytest.approx(float(embedding(built, IMAGE) @ vector), abs=1e-5)


def test_several_pictures_stand_for_their_mean(built):
    mean = F.normalize(embedding(built, CROP) + embedding(built, photo(8)), dim=0)
    result = built.explainer.explain(IMAGE, mine([CROP, photo(8)]))
    assert result.similarity[0] == pytest.approx(float(embedding(built, IMAGE) @ mean), abs=1e-5)


def test_a_words_embedding_is_that_word(built):
    (vector,) = library_text_embeddings(built.model, built.processor, ["a photo of a dog."])
    result = built.explainer.explain(IMAGE, ["dog", probe(vector)], scale="raw")
    torch.testing.assert_close(result.grids[1], result.grids[0], rtol=0, atol=1e-3)
    assert result.scores.evidence[1] == pytest.approx(float(result.scores.evidence[0]), abs=1e-3)
    assert [r.word for r in result.removed[1]] == [r.word for r in result.removed[0]]


@pytest.mark.parametrize("osp", [True, False, OSP(["sofa", "bus"])])
def test_no_result_depends_on_the_other_prompts_or_images(explainer, osp):
    prompts, options = ["cat", mine(), "dog", probe()], {"osp": osp, "scale": "raw"}
    _, together = explainer.explain_many([photo(2), IMAGE], prompts, **options)
    for i, prompt in enumerate(prompts):
        alone = explainer.explain(IMAGE, prompt, **options)
        torch.testing.assert_close(together.grids[i], alone.grids[0], rtol=0, atol=1e-4)
        assert together.scores.evidence[i] == pytest.approx(float(alone.scores.evidence), abs=1e-4)
        assert [r.word for r in together.removed[i]] == [r.word for r in alone.removed[0]]


def test_the_name_is_never_read(explainer):
    names = ["dog", "n99999999", "../<b>=x"]
    result = explainer.explain(IMAGE, [Query.from_image(CROP, name=n) for n in names], scale="raw")
    assert result.texts == names
    torch.testing.assert_close(result.grids, result.grids[:1].expand(3, -1, -1))
    torch.testing.assert_close(result.scores.evidence, result.scores.evidence[:1].expand(3))


def test_named_distractors_are_projected_out(built):
    texts = ["a photo of a sofa.", "a photo of a bus."]
    atoms = library_text_embeddings(built.model, built.processor, texts).float()
    settings = built.explainer.settings({"osp": OSP(["sofa", "bus"])})
    plan = built.explainer.plan([mine(), probe()], settings)
    assert (plan.queries @ atoms.T).abs().max() < 1e-4
    assert [{r.word for r in each} for each in plan.projection.removed] == [{"sofa", "bus"}] * 2


class TestAcrossTheGap:
    """Every cell and every picture lies far out along one axis, as in a trained model."""

    @pytest.fixture
    def world(self, explainer, monkeypatch):
        world = World(explainer.adapter, alike=("dog", "cat"))
        self.scene = lambda *things: world.image(
            (np.s_[:, :], {"gap": 60}), *((at, s | {"gap": 60}) for at, s in things)
        )
        self.picture = lambda **scores: self.scene((np.s_[:, :], scores)).features.embedding()[0]
        grey = F.normalize(world(["gap"]), dim=1)
        monkeypatch.setattr(explainer.adapter, "embed_images", lambda images: grey)
        return world

    def test_a_picture_is_seen_only_where_its_kind_is(self, world):
        plan = world.plan([probe(self.picture(dog=7))])
        assert plan.describe()["queries"]["probe"]["taken_for"] == "image"
        dog, bus = (plan.apply(self.scene((LEFT, {w: 7}))).scores for w in ("dog", "bus"))
        assert min(dog.similarity, bus.similarity) > 0.95
        assert dog.presence > 0.99
        assert bus.presence < 0.01

    def test_a_look_alike_puts_it_out_and_is_named(self, world):
        plan = world.plan([probe(self.picture(dog=7))])
        scores = plan.apply(self.scene((LEFT, {"dog": 6, "cat": 9}))).scores
        assert (bool(scores.presence < 0.5), plan.words[scores.rival]) == (True, "cat")

    def test_two_pictures_of_one_kind_are_told_apart(self, world):
        # "cat" and "zebra" are too faint to count as words: they are each dog's own detail.
        one, other = {"dog": 8, "cat": 3, "zebra": -3}, {"dog": 8, "cat": -3, "zebra": 3}
        queries = [
            Query.from_vector(self.picture(**s), name=n)
            for n, s in zip("ab", (one, other), strict=True)
        ]
        maps = world.plan(queries).competing().apply(self.scene((LEFT, one), (RIGHT, other)))
        ahead = (leads := competition.leads(maps)[0])[0] - leads[1]
        assert ahead[:, :6].min() > 0.2
        assert ahead[:, 10:].max() < -0.2

    def test_a_direction_needs_no_word(self, world):
        direction = world(["scratched"])[0] + 0.1 * world(["gap"])[0]
        plan = world.plan([probe(direction)])
        assert plan.describe()["queries"]["probe"]["taken_for"] == "direction"
        assert plan.apply(self.scene((RIGHT, {"scratched": 7, "cat": 9}))).scores.presence > 0.9
        assert plan.apply(self.scene((RIGHT, {"cat": 9}))).scores.presence < 0.01

    def test_a_picture_does_not_beat_every_word(self, world):
        difference, _ = world.plan([probe(self.picture(dog=7)), "bus"]).difference()
        assert difference.shape == (1, WIDTH)
        assert difference @ self.picture(dog=7) > 0 > difference @ self.picture(bus=7)


def test_compare_gives_the_models_own_margin_between_two_pictures(built, tmp_path):
    other = Query.from_image(photo(8), name="other")
    result = built.explainer.compare(IMAGE, mine(), other)
    expected = embedding(built, IMAGE) @ (embedding(built, CROP) - embedding(built, photo(8)))
    assert result.margin == pytest.approx(float(expected), abs=1e-5)
    assert result.save(tmp_path)["texts"] == ["my_mug", "other"]
    with pytest.raises(UnghostError, match="same vector"):
        built.explainer.compare(IMAGE, mine(), Query.from_image(CROP))


def test_a_query_may_be_a_part_or_a_whole(explainer):
    assert explainer.segment(IMAGE, [mine(), "leg"], within="cat").texts == ["my_mug", "cat leg"]
    result = explainer.segment(IMAGE, ["handle", probe()], within=mine())
    assert result.texts == ["handle", "probe"]
    assert set(result.to_dict()["settings"]["queries"]) == {"probe", "my_mug"}


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed in range(3):
        photo(seed).save(folder / f"{seed}.png")
    return folder


def test_a_run_resumes_only_with_the_same_queries(explainer, photos, tmp_path):
    def run(*prompts):
        return unghost.run(explainer, photos, prompts, out=tmp_path / "run", segment=True, tiles=1)

    rows = [row for row in run("cat", mine(), probe()).table.to_pylist() if row["image"] == "1.png"]
    expected = explainer.explain(IMAGE, ["cat", mine(), probe()], tiles=1)
    assert [row["prompt"] for row in rows] == ["cat", "my_mug", "probe"]
    assert [r["similarity"] for r in rows] == pytest.approx(expected.similarity.tolist(), abs=1e-5)
    photo(3).save(photos / "3.png")
    for prompts, cause in [
        (("cat", mine(photo(8)), probe()), "'my_mug' is another image"),
        (("cat", mine(), probe(-PROBE)), "'probe' is another vector"),
        (("cat", mine(), "probe"), "'probe' was 'vector', and is now 'text'"),
        ((Query.from_image(CROP, name="cat"), mine(), probe()), "'cat' was 'text'"),
    ]:
        with pytest.raises(UnghostError, match=cause):
            run(*prompts)
    assert run("cat", mine(CROP.copy()), probe(torch.tensor(PROBE))).table.num_rows == 12


def test_a_manifests_own_prompt_cannot_take_a_querys_name(explainer, photos, tmp_path):
    (manifest := photos / "list.csv").write_text("image,prompt\n0.png,probe\n")
    with pytest.raises(UnghostError, match="name of its own"):
        unghost.run(explainer, manifest, probe(), out=tmp_path / "run")


def test_a_query_survives_pickling_and_later_edits_of_its_source():
    vector, crop = PROBE.copy(), CROP.copy()
    queries = [probe(vector), mine(crop)]
    vector[0] += 1
    crop.putpixel((0, 0), (1, 2, 3))
    copies = pickle.loads(pickle.dumps(queries))
    assert [(q.name, q.describe()) for q in copies] == [
        (q, q.describe()) for q in (probe(), mine())
    ]


def test_the_commands_take_files(run_cli, explainer, model_folder, photos):
    CROP.save("a=b.png")
    np.save("w.npy", PROBE[None])
    given = [photos / "1.png", "--model", model_folder, "--query", "a=b.png"]
    given += ["--query", "probe=w.npy", "--json"]
    (summary,) = json.loads(run_cli("explain", *given, "-p", "cat").out)
    expected = explainer.explain(IMAGE, ["cat", mine(), probe()]).similarity.tolist()
    assert [p["prompt"] for p in summary["prompts"]] == ["cat", "a=b", "probe"]
    assert [p["similarity"] for p in summary["prompts"]] == pytest.approx(expected, abs=1e-5)
    for command in ("segment", "compare"):
        (summary,) = json.loads(run_cli(command, *given).out)
        assert summary["settings"]["queries"]["probe"]["checksum"] == probe().describe()["checksum"]
    np.save("w.npy", np.array([{}]), allow_pickle=True)
    done = run_cli("explain", *given)
    assert (done.status, "not an array of numbers" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("vector", "cause"),
    [
        ([1.0, float("nan")], "NaN"),
        (torch.tensor([1.0, torch.inf]).half(), "infinity"),
        (np.zeros(32), "all zeros"),
        (np.ones((2, 32)), r"shape \[2, 32\]"),
        ([], "shape"),
        (3.0, "shape"),
        ("dog", "real numbers"),
        ([[1], [1, 2]], "real numbers"),
        (np.ones(32, complex), "real numbers"),
    ],
)
def test_a_bad_vector_is_refused(vector, cause):
    with pytest.raises(UnghostError, match=cause):
        probe(vector)


def test_where_a_query_cannot_apply(explainer, tmp_path):
    tiny_diffusion.BUILDERS["sd2"](tmp_path)
    diffusion = unghost.Explainer.from_pretrained(tmp_path)
    for call, cause in [
        (lambda: explainer.explain(IMAGE, probe(np.ones(512))), "512 values.* have 32"),
        (lambda: explainer.explain(IMAGE, [probe(), probe(-PROBE)]), "name of its own"),
        (lambda: explainer.segment(IMAGE, ["Probe", probe()]), "name of its own"),
        (lambda: explainer.explain(IMAGE, {"dog": PROBE}), r"Query\.from_vector"),
        (lambda: explainer.explain(IMAGE, [CROP]), r"Query\.from_image"),
        (lambda: diffusion.explain(IMAGE, ["cat", mine()]), "DAAM .* 'my_mug'"),
        (lambda: OSP(["cat", mine()]), "is a Query"),
        (lambda: evaluation.leakage(explainer, ["cat", mine()]), "is a Query"),
        (lambda: evaluation.ghost_sources(explainer, IMAGE, mine()), "is a Query"),
        (lambda: Query.from_image(CROP, name=" "), "name is text"),
        (lambda: Query.from_image([]), "no image"),
        (lambda: Query("dog"), "from_image"),
    ]:
        with pytest.raises(UnghostError, match=cause):
            call()
