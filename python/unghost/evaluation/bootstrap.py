"""Uncertainty by resampling the images: 95% intervals as they stream past, and p-values."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

RESAMPLES = 1000


def weights(images: int, seed: int) -> Iterator[np.ndarray]:
    """For each image in turn, how often it is in the dataset (once) and in each resample."""
    rng, undrawn = np.random.default_rng(seed), np.full(RESAMPLES, images)
    for number in range(images):
        # Drawing with replacement is a multinomial, here as binomials.
        draws = rng.binomial(undrawn, 1 / (images - number))
        undrawn -= draws
        yield np.append(1, draws)


def intervals(samples: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """From each metric's [1 + resamples]. NaN is a share of nothing, and is left out."""
    found = {}
    for name, values in samples.items():
        if not np.isnan(values[0]):
            low, high = np.nanpercentile(values[1:], [2.5, 97.5])
            found[name] = {"value": float(values[0]), "low": float(low), "high": float(high)}
    return found


def correlation(
    x: np.ndarray, y: np.ndarray, groupings: Sequence[Sequence[str]]
) -> tuple[float, float | None]:
    """Pearson's r, and its p-value where points that share a group are not independent.

    The slope's variance is the sum of a jackknife over each grouping, which errs on the safe side.
    With fewer than three groups there is none.
    """
    from scipy import stats

    x, y = stats.zscore(x), stats.zscore(y)
    r, terms = float(np.mean(x * y)), np.stack([np.ones_like(x), x, y, x * x, x * y])
    variance, fewest = 0.0, len(x)
    for grouping in groupings:
        names, group = np.unique(grouping, return_inverse=True)
        sums = np.stack([np.bincount(group, term) for term in terms])
        n, sum_x, sum_y, sum_xx, sum_xy = sums.sum(1, keepdims=True) - sums
        spread = n * sum_xx - sum_x**2
        if len(names) < 3 or spread.min() < 1e-9:
            return r, None
        slopes = (n * sum_xy - sum_x * sum_y) / spread
        variance += (len(names) - 1) * np.mean((slopes - r) ** 2)
        fewest = min(fewest, len(names))
    return r, float(2 * stats.t.sf(abs(r) / max(variance, 1e-300) ** 0.5, fewest - 1))
