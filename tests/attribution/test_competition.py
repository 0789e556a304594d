"""Prompts that compete for cells, in images whose scores are chosen."""

import numpy as np
import pytest
import torch

from support.planted import ALL, GRID, LEFT, RIGHT, World
from support.slow_methods import bilinear
from unghost.attribution import competition
from unghost.attribution.competition import NONE, label_map, leads, part_prompts


@pytest.fixture
def world(tiny):
    return World(tiny("transformers-siglip").explainer.adapter, alike=("sheep", "dog"))


def labels(world, prompts, image, within=False):
    return label_map(leads(world.plan(prompts).competing().apply(image), within))[0]


@pytest.mark.parametrize("at_once", [1, 2, 100])
@pytest.mark.parametrize("size", [(37, 50), (4, 6), (3, 2)])
def test_labels_are_the_arg_max_of_the_upsampled_leads(monkeypatch, size, at_once):
    monkeypatch.setattr(competition, "_VALUES_AT_ONCE", at_once * size[0] * size[1])
    ahead = torch.randn(7, 4, 6, generator=torch.Generator().manual_seed(0)).double() - 0.7
    ahead[1] = -1  # it leads nowhere, so it is left out, and the others must keep their numbers
    expected = np.argmax([np.zeros(size), *(bilinear(each, size) for each in ahead)], 0) - 1
    assert len(np.unique(expected)) > 2
    assert np.array_equal(label_map(ahead, size), expected)
    if size == ahead.shape[1:]:
        assert np.array_equal(label_map(ahead[None])[0], expected)


def test_with_no_lead_there_is_no_label():
    ahead = torch.stack([torch.zeros(2, 3), -torch.ones(2, 3)])
    assert (
        label_map(ahead).unique().tolist() == label_map(ahead, (5, 7)).unique().tolist() == [NONE]
    )


def test_each_thing_gets_its_own_cells_and_the_rest_is_none(world):
    image = world.image((np.s_[:, :5], {"bus": 10}), (np.s_[:, 11:], {"cat": 14, "bus": 7}))
    found = labels(world, ["cat", "pizza", "bus"], image)
    for columns, label in ((np.s_[:4], 2), (np.s_[7:9], NONE), (np.s_[12:], 0)):
        assert found[:, columns].unique().tolist() == [label]


def test_a_prompt_that_is_put_out_gets_no_cell(world):
    image = world.image((LEFT, {"sheep": 14, "dog": 19}))
    assert labels(world, ["sheep"], image).unique().tolist() == [NONE]
    assert labels(world, ["sheep", "dog"], image).unique().tolist() == [NONE, 1]
    image = world.image((LEFT, {"sheep": 14, "kitchen": 19}))
    assert labels(world, ["sheep"], image).unique().tolist() == [NONE, 0]


@pytest.mark.parametrize("within", [False, True])
def test_a_blank_image_gets_no_label(world, within):
    prompts, thing = ["person head", "person"], (ALL, {"person head": 14, "person": 14})
    assert (labels(world, prompts, world.image(thing), within) != NONE).all()
    assert (labels(world, prompts, world.image(thing, blank=True), within) == NONE).all()


def test_parts_stay_within_their_whole(world):
    prompts = part_prompts(["head", "leg"], "person")
    assert prompts == ["person head", "person leg", "person"]
    top, bottom = np.s_[: GRID[0] // 2, :8], np.s_[GRID[0] // 2 :, :8]
    stray = RIGHT, {"person head": 12, "person leg": 9}
    body = (top, {"man": 12, "person head": 8}), (bottom, {"man": 12, "person leg": 8})

    found = labels(world, prompts, world.image(*body, stray), within=True)

    for where, label in ((np.s_[:3, :6], 0), (np.s_[5:, :6], 1), (np.s_[:, 10:], NONE)):
        assert found[where].unique().tolist() == [label]
    assert (labels(world, prompts, world.image(stray), within=True) == NONE).all()
