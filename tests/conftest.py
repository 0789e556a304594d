import os
from functools import cache
from types import SimpleNamespace

import pytest

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    # Before torch starts: more threads than cores would make every test many times slower.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // int(workers))))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file stays in one process, which builds its models and servers once."""
    from xdist.scheduler import LoadFileScheduling

    config.option.loadscopereorder = False  # which would start files of a few long tests last
    return LoadFileScheduling(config, log)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither process is left alone at the end."""
    long = {
        item.path
        for item in items
        if item.get_closest_marker("weights") or "ray_cluster" in item.fixturenames
    }
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture(scope="session", autouse=True)
def _private_embedding_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "UNGHOST_CACHE_DIR" not in os.environ:
            patch.setenv("UNGHOST_CACHE_DIR", str(tmp_path_factory.mktemp("embeddings")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A shared small model by name, with its explainer. Tests that change one build their own."""
    import unghost
    from support.tiny_models import BUILDERS

    @cache
    def build(kind):
        model, processor = BUILDERS[kind](tmp_path_factory.mktemp("model"))
        explainer = unghost.Explainer.from_model(model, processor)
        return SimpleNamespace(model=model, processor=processor, explainer=explainer)

    return build


@pytest.fixture(scope="session")
def explainer(tiny):
    """The small SigLIP's."""
    return tiny("transformers-siglip").explainer


@pytest.fixture(scope="session")
def model_folder(tiny, tmp_path_factory):
    """The small SigLIP, saved as a user would save it."""
    folder = tmp_path_factory.mktemp("siglip")
    tiny("transformers-siglip").model.save_pretrained(folder)
    tiny("transformers-siglip").processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def siglip():
    """The default model, with trained weights."""
    import unghost

    return unghost.Explainer.from_pretrained()


@pytest.fixture
def encoded(monkeypatch):
    """The number of views in each forward pass of the vision tower."""
    from unghost.attribution.views import ViewEncoder

    passes, encode = [], ViewEncoder.encode

    def counting(self, batch):
        passes.append(sum(len(views.pixels) for views in batch))
        return encode(self, batch)

    monkeypatch.setattr(ViewEncoder, "encode", counting)
    return passes


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run `unghost ...` in this process, in an empty folder."""
    from unghost.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def ray_cluster():
    """Two real Ray nodes: pass `ray=ray_cluster.address`."""
    from support.ray_cluster import two_nodes

    with two_nodes() as cluster:
        yield cluster
