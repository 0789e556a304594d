import random
from collections import Counter

import pytest

from unghost import UnghostError
from unghost.study.assignment import assign, round_size, trial_count


def designs():
    rng = random.Random(0)
    yield 50, 5, 30
    for _ in range(40):
        methods = rng.randint(1, 4)
        trials = 2 * methods * rng.randint(1, 6)
        yield trials + rng.randrange(12), methods, trials


def test_every_design_is_balanced():
    for photos, methods, trials in designs():
        size = round_size(photos, methods, trials)
        lists = assign(photos, methods, trials, size + 1, random.Random(photos))
        assert len(lists) == 2 * size
        for own in lists:
            assert len({trial.photo for trial in own}) == len(own) == trials
            conditions = Counter((trial.method, trial.arm) for trial in own)
            assert list(conditions.values()) == [trials // (2 * methods)] * 2 * methods
            if trials % (6 * methods) == 0:
                kinds = Counter(trial[1:4] for trial in own)
                assert list(kinds.values()) == [trials // (6 * methods)] * 6 * methods
        for one_round in (lists[:size], lists[size:]):
            seen = [trial for own in one_round for trial in own]
            views = Counter(trial[:4] for trial in seen)
            assert (len(views), len(set(views.values()))) == (6 * methods * photos, 1)
            right_first = Counter(
                (t.method, t.arm, t.prompt == t.swapped) for t in seen if t.prompt < 2
            )
            assert (len(right_first), len(set(right_first.values()))) == (4 * methods, 1)
        in_each_order = Counter(trial for own in lists for trial in own)
        assert (len(in_each_order), len(set(in_each_order.values()))) == (12 * methods * photos, 1)


def test_the_papers_design_shows_each_map_four_times():
    lists = assign(50, 5, trial_count(None, 50, 5), 200, random.Random(0))
    assert set(Counter(trial[:4] for own in lists for trial in own).values()) == {4}


def test_the_seed_decides_and_a_place_in_the_list_says_nothing():
    first, again, other = (assign(12, 2, 12, 240, random.Random(seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert all(90 < sum(own[place].arm for own in first) < 150 for place in range(12))


@pytest.mark.parametrize(
    ("photos", "methods", "expected"),
    [(50, 1, 30), (50, 3, 36), (20, 3, 18), (11, 2, 8), (2, 1, 2)],
)
def test_the_default_number_of_trials(photos, methods, expected):
    assert trial_count(None, photos, methods) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((30, 50, 2), "multiple of 4"),
        ((12, 10, 2), "fewer trials"),
        ((None, 5, 3), "fewer methods"),
    ],
)
def test_a_design_that_cannot_be_balanced_is_refused(given, message):
    with pytest.raises(UnghostError, match=message):
        trial_count(*given)
