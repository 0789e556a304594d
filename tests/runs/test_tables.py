"""Runs over Parquet, objects of the datasets library and URLs."""

import pickle
import shutil

import fsspec
import pytest

import unghost
from support.runs import outcome, snapshot
from support.tables import as_object, only, rows_of, saved, upload, write_parquet
from unghost import UnghostError
from unghost._utils import cluster
from unghost.data.remote import Remote

pytestmark = pytest.mark.filterwarnings("ignore:No single class")
FORMS = ["parquet", "arrow", "memory", "stream"]


@pytest.fixture
def rows(coco):
    return only(rows_of(coco), "image", "labels")


@pytest.fixture
def table(tmp_path):
    def table(form, rows):
        if form == "parquet":
            write_parquet(tmp_path / "hub/data/train-00000-of-00002.parquet", rows[:3])
            write_parquet(tmp_path / "hub/data/train-00001-of-00002.parquet", rows[3:])
            return tmp_path / "hub"
        data = as_object(rows)
        if form == "arrow":
            return saved(data, tmp_path / f"saved {len(list(tmp_path.iterdir()))}")
        return data.to_iterable_dataset() if form == "stream" else data

    return table


def told(out):
    """Rows, maps, photos and counts: all but where the images are."""
    found = outcome(out)
    return found | {"manifest": found["manifest"] | {"root": None}}


def test_a_run_equals_one_over_the_same_files(again, coco, rows, table, tmp_path):
    again("files", False, images=coco / "instances.json")
    expected = told(tmp_path / "files")
    assert {facts[0]["labelled"] for facts in expected["images"].values()} == {True, False}
    inputs = [table(form, rows) for form in FORMS]
    inputs += [inputs[1].shuffle(0), upload(inputs[0]), f"{upload(coco)}/instances.json"]
    for number, images in enumerate(inputs):
        assert again(f"{number}", False, images=images) == len(rows)
        assert told(tmp_path / f"{number}") == expected
    assert again("files", False, images=inputs[1]) == 0


@pytest.mark.parametrize("form", FORMS[:2])
def test_rows_without_names_never_get_stale_scores(form, again, rows, table, tmp_path):
    rows = [row | {"image": row["image"] | {"path": None}} for row in rows]
    assert again(compare=False, images=table(form, rows[:5])) == 5
    # Reordered, one replaced and one added.
    changed = [rows[n] for n in (1, 0, 9, 4, 3, 5)]
    assert again(images=table(form, changed)) == 2
    before = snapshot(tmp_path / "out")
    for other, message in (
        (changed[1:], "no longer listed"),
        ([rows[2], *rows[6:9]] * 2, "most rows"),
    ):
        with pytest.raises(UnghostError, match=message):
            again(images=table(form, other))
    assert snapshot(tmp_path / "out") == before
    assert again(images=table(form, changed[1:]), prune=True) == 0


def test_a_photo_that_is_replaced_in_a_store(again, photos, monkeypatch):
    for file in sorted(photos.iterdir())[3:]:
        spare = file.read_bytes()
        file.unlink()
    url, store = upload(photos), fsspec.filesystem("memory")
    assert again(compare=False, images=url) == 3
    store.pipe(f"{url}/0001.png", spare)
    assert again(images=url) == 1

    # Where objects have an ETag, those that keep it are not read again.
    info, read, fetched = type(store).info, Remote.read, []

    def tagged(self, path, **options):
        facts = info(self, path, **options)
        return facts | {"ETag": facts["type"] == "file" and hash(self.cat_file(path))}

    monkeypatch.setattr(type(store), "info", tagged)
    assert again(compare=False, images=url) == 0
    monkeypatch.setattr(Remote, "read", lambda p, *span: fetched.append(p.name) or read(p, *span))
    store.pipe(f"{url}/0002.png", (photos / "0001.png").read_bytes())
    assert again(compare=False, images=url) == 1
    assert set(fetched) == {"0002.png"}


def test_workers_need_nothing_but_their_task(again, rows, table, tmp_path, monkeypatch):
    def spread_to_another_machine(start_actor, tasks, **how):
        sent = list(map(pickle.dumps, tasks))
        folder.rename(tmp_path / "away")
        made = [start_actor()(pickle.loads(task)) for task in sent]
        (tmp_path / "away").rename(folder)
        yield from made

    monkeypatch.setattr(cluster, "spread", spread_to_another_machine)
    folder = tmp_path / "saved"
    again("here", False, images=(data := saved(as_object(rows[:4]), folder)))
    again("arrow", False, images=data, ray=True)
    again("parquet", False, images=(folder := table("parquet", rows[:4])), ray=True)
    assert told(tmp_path / "arrow") == told(tmp_path / "parquet") == told(tmp_path / "here")


def test_photos_of_parquet_that_has_moved_or_changed(again, rows, table, tmp_path):
    again(compare=False, images=table("parquet", rows[:4]))
    expected = unghost.load_run(tmp_path / "out").image("0002.png")
    shutil.copytree(tmp_path / "hub", tmp_path / "moved")
    assert (
        unghost.load_run(tmp_path / "out", image_root=upload(tmp_path / "moved")).image("0002.png")
        == expected
    )
    table("parquet", rows[1:5])
    with pytest.raises(UnghostError, match="has changed since the run"):
        unghost.load_run(tmp_path / "out").image("0002.png")
