"""Intervals and tests on each participant's means, since their answers are not independent."""

from typing import Any

import numpy as np
from scipy import stats

from unghost._utils.errors import import_extra

_NO_SPREAD = 1e-12


def interval(values: np.ndarray, least: float, most: float) -> dict[str, float | None]:
    """The mean of one value per participant, with Student's 95% interval if there are several."""
    mean = float(values.mean())
    if len(values) < 2:
        return {"value": mean, "low": None, "high": None}
    half = float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5)
    return {"value": mean, "low": max(mean - half, least), "high": min(mean + half, most)}


def two_way(means: np.ndarray) -> dict[str, dict[str, Any]]:
    """The repeated-measures ANOVA of [participants, methods, arms]. One method has only "osp".

    With two arms, each effect is exactly that of a one-way table. The library's design matrix for
    the whole one takes many times as long.
    """
    tables = {
        "method": means.mean(2),
        "osp": means.mean(1),
        "interaction": means[..., 1] - means[..., 0],
    }
    return {effect: _one_way(table) for effect, table in tables.items() if table.shape[1] > 1}


def _one_way(table: np.ndarray) -> dict[str, Any]:
    """`F` and `p` are `None` where no error is left to hold the effect against."""
    library = import_extra("statsmodels.stats.anova", "study")
    count, levels = table.shape
    df = [levels - 1, (levels - 1) * (count - 1)]
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    scatter = residuals.T @ residuals
    if count < 2 or np.trace(scatter) < _NO_SPREAD:
        return {"F": None, "df": df, "epsilon": None, "p": None}
    unit, level = np.indices(table.shape).reshape(2, -1)
    long = import_extra("pandas", "study").DataFrame(
        {"unit": unit, "level": level, "value": table.ravel()}
    )
    fitted = library.AnovaRM(long, "value", "unit", within=["level"]).fit()
    ratio = max(0.0, float(fitted.anova_table["F Value"].iloc[0]))
    # Greenhouse and Geisser's correction, since some methods are more alike than others.
    epsilon = float(np.trace(scatter) ** 2 / (df[0] * (scatter**2).sum()))
    p = float(stats.f.sf(ratio, epsilon * df[0], epsilon * df[1]))
    return {"F": ratio, "df": df, "epsilon": epsilon, "p": p}
