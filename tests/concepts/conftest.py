import pytest

from support.scripted_lvlm import NAMES, ScriptedLVLM, write_scenes
from unghost import concepts


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="session")
def found(scenes):
    return concepts.discover(scenes, ScriptedLVLM(), concepts=NAMES)


@pytest.fixture(scope="session")
def bases(scenes):
    """Its vectors are the planted directions, which no contrast has moved."""
    return concepts.discover(scenes, ScriptedLVLM(), concepts=NAMES, contrast=False)
