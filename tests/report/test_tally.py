import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from unghost.report.tally import COUNTS, Tally


def random_rows(size, prompts, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "image": np.arange(size).astype(str),
        "prompt": rng.integers(0, prompts, size).astype(str),
        **{name: rng.random(size, np.float32) for name in ("presence", "peak", "area")},
        "labelled": pa.array(rng.random(size) < 0.3, mask=rng.random(size) < 0.2),
        "rival": pa.array(rng.integers(0, 3, size).astype(str), mask=rng.random(size) < 0.5),
    }
    return pa.table(columns)


@pytest.mark.parametrize("batch_rows", [7, 2000])
def test_streaming_agrees_with_pandas(batch_rows):
    table, tally = random_rows(2000, 30), Tally(3, score="presence", cut=0.5, ghosts=True)
    for batch in table.to_batches(batch_rows):
        tally.add(batch)

    def expected(rows, most):
        absent, present = rows[rows.labelled.eq(False)], rows[rows.labelled.eq(True)]
        seen, missed = absent[absent.presence >= 0.5], present[present.presence < 0.5]
        lists = {
            "hallucinations": seen.nlargest(most, "presence"),
            "ghosts": absent.nlargest(most, "area"),
            "misses": missed.nsmallest(most, "presence"),
            "strongest": rows.nlargest(most, "presence"),
            "doubtful": rows.assign(far=(rows.presence - 0.5).abs()).nsmallest(most, "far"),
        }
        counted = (rows, rows[rows.presence >= 0.5], absent, seen, present, missed)
        return {name: list(some.image) for name, some in lists.items()}, list(map(len, counted))

    def found(leaders, group):
        return {n: [r["image"] for r in v.by_group([group])[group]] for n, v in leaders.items()}

    frame = table.to_pandas()
    assert found(tally.overall, 0) == expected(frame, 18)[0]
    for prompt, rows in frame.groupby("prompt"):
        number = tally.prompts[prompt]
        assert (found(tally.per_prompt, number), list(tally.counts[number])) == expected(rows, 3)
        bins = pd.cut(rows.presence, np.linspace(0, 1, 11), right=False).value_counts(sort=False)
        assert list(tally.histograms[number]) == list(bins)
        assert tally.rivals[number] == rows.rival.value_counts().to_dict()


def test_saturated_presences_go_by_peak_and_nan_is_never_shown():
    columns = {
        "image": ["weak", "broken", "strong"],
        "prompt": ["cat"] * 3,
        "presence": [1.0, float("nan"), 1.0],
        "peak": [0.2, 1.0, 0.9],
        "area": [0.1] * 3,
        "labelled": pa.nulls(3, pa.bool_()),
    }
    tally = Tally(3, score="presence", cut=0.5)
    tally.add(pa.record_batch(columns))
    strongest = tally.per_prompt["strongest"].by_group([0])[0]
    assert [row["image"] for row in strongest] == ["strong", "weak"]
    assert tally.counts[0, COUNTS.index("seen")] == 2


def test_memory_does_not_grow_with_the_rows():
    tally, held = Tally(3, score="presence", cut=0.5), []
    tracemalloc.start()
    try:
        for seed in range(40):
            tally.add(random_rows(5000, 20, seed).to_batches()[0])
            held.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
    finally:
        tracemalloc.stop()
    # One byte for each of the 175,000 later rows would be more.
    assert held[-1] - held[4] < 150_000
