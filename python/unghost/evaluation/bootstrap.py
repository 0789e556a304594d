"""95% intervals from resamples of the images, which stream past one at a time."""

from collections.abc import Iterator, Mapping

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
