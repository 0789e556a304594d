"""The OSP paper's tables: the arms of each, and our figures beside the paper's."""

import csv
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from paper_scores import Bench, Photo, Scores, Store, changed, photos, resampled, resamples
from unghost import OSP, Explainer, UnghostError, dictionary
from unghost._utils.text import markdown_table
from unghost.attribution.methods import METHODS
from unghost.attribution.plan import Plan
from unghost.attribution.settings import Settings
from unghost.data.datasets import Dataset, Sample
from unghost.evaluation import bootstrap
from unghost.evaluation.metrics import AT_SETTINGS, TITLES, Metrics
from unghost.evaluation.protocols import Pair
from unghost.evaluation.summary import authors_cut
from unghost.models.base import Capability

FOUR = ("legrad", "gradcam", "chefercam", "attentioncam")
FAMILIES = {"clip": "CLIP", "siglip": "SigLIP", "diffusion": "SD"}
DICTIONARIES = {
    "classes": "Classes",
    "wordnet": "WordNet",
    "gemini": "Gemini",
    "gpt-oss": "GPT-OSS",
}
# The paper's limits were tuned on its own weights, and on others may filter out every distractor.
# So each table also has an arm at the greatest limit of Table A.19's encoders.
LOOSE, PLAIN = 0.9, "plain"
NUMBERS = {
    "coco": ("A.13", "A.14", "A.15", "A.16", "A.17"),
    "imagenet-seg": ("2", "A.4", "A.5", "A.6", "A.7"),
}
PAPER_METRICS = (
    *("auroc", "miou", "accuracy", "map"),
    *("negative_miou", "negative_accuracy", "negative_map", "gap"),
)
# Pearson's and Spearman's r, for CLIP.
A3 = {
    "legrad": (0.2231, 0.2148),
    "gradcam": (0.3515, 0.3407),
    "chefercam": (0.1791, 0.1603),
    "attentioncam": (0.2295, 0.1760),
}
# AUROC by the number of atoms, for CLIP.
A8 = {0: 79.62, 3: 81.66, 5: 82.16, 10: 82.09, 20: 81.90, 40: 81.51, 60: 81.40, 80: 81.40}
# Insertion and deletion, for CLIP: plain, and with OSP.
A9 = {
    "legrad": ((25.08, 18.48), (25.15, 18.56)),
    "gradcam": ((24.47, 20.51), (24.69, 19.61)),
    "chefercam": ((24.47, 19.25), (24.78, 19.10)),
    "attentioncam": ((23.03, 22.44), (23.63, 21.03)),
}

Label = tuple[str, str]  # a method and an arm
Change = tuple[np.ndarray, np.ndarray]  # plain and with OSP, each [1 + resamples]


@cache
def published(table: str, method: str, family: str) -> dict[str, tuple[float, float]]:
    """Each metric's figure, plain and with OSP. Empty if the paper has no such row."""
    lines = Path(__file__).with_name("paper_figures.csv").read_text(encoding="utf-8").splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        if (row["table"], row["method"], row["family"]) == (table, method, family):
            row["gap"] = row["gap"] and f"0 {row['gap']}"
            return {m: tuple(map(float, row[m].split())) for m in PAPER_METRICS if row[m]}
    return {}


@dataclass
class Measured:
    """One model's arms."""

    plans: Mapping[Label, Plan]
    scores: Mapping[Label, Scores]
    pairs: Sequence[Sequence[Pair]]  # of each photo
    weights: np.ndarray

    def extent(self, label: Label) -> list[str]:
        return [f"{len(self.scores[label])}", f"{self.changed(label):.0f}%"]

    def changed(self, label: Label) -> float:
        """The percentage of the positives that OSP did anything to."""
        plan, pairs = self.plans[label], self.pairs[: len(self.scores[label])]
        rows = [plan.prompts.index(pair.positive) for own in pairs for pair in own]
        return 100 * float(np.mean([changed(plan, row) for row in rows]))

    def metrics(self, label: Label, cuts: str) -> Metrics:
        cut = authors_cut(label[0], label[1] == PLAIN) if cuts == "authors'" else None
        return resampled(self.scores[label], cut, self.weights)

    def changes(self, label: Label) -> dict[tuple[str, str], Change]:
        """By metric and rule for the thresholds."""
        found = {}
        for cuts in ("authors'", "equal"):
            plain, own = self.metrics((label[0], PLAIN), cuts), self.metrics(label, cuts)
            found |= {(name, cuts): (plain[name], own[name]) for name in plain}
        return found


@dataclass
class Tables:
    """A table comes as lines of Markdown, and all of its figures are added to `figures`."""

    explainers: Sequence[Explainer]
    store: Store
    dictionaries: Path | None
    limit: int = sys.maxsize
    chefercam_limit: int = sys.maxsize
    faithfulness_limit: int = sys.maxsize
    steps: int = 20
    size: int | None = None
    seed: int = 0
    figures: list[dict[str, Any]] = field(default_factory=list)

    def plan(self, explainer: Explainer, data: Sequence[Dataset], settings: Settings) -> Plan:
        classes, settings = (
            list(data[0].classes),
            replace(settings, size=self.size or settings.size),
        )
        if explainer.can(Capability.KEY_PROJECTION) or settings.scale == "calibrated":
            return explainer.plan(classes, settings)
        return explainer.embedding_plan(classes, settings, neighbours=False)

    def measure(
        self,
        explainer: Explainer,
        data: Sequence[Dataset],
        arms: Mapping[Label, Settings],
        samples: Iterator[tuple[Sample, list[Pair]]],
        score: Any = Photo.overlaps,
        limits: Mapping[str, int] | None = None,
    ) -> Measured:
        """`limits` are by method."""
        plans = {label: self.plan(explainer, data, settings) for label, settings in arms.items()}
        most = min(self.limit, sum(map(len, data)))
        each = {label: min(most, (limits or {}).get(label[0], most)) for label in plans}
        bench = Bench(explainer, self.store, list(plans.values()))
        scores, pairs = bench.measure(plans, samples, score, each)
        return Measured(plans, scores, pairs, resamples(len(pairs), self.seed))

    def words(self, name: str, kind: str, data: Sequence[Dataset]) -> Any:
        if name == "classes":
            return dictionary.from_classes(data[0].classes)
        if name == "wordnet":
            return dictionary.from_wordnet(data[0].classes, per_relation=8)
        if self.dictionaries is None:
            raise UnghostError(
                f"Give --dictionaries: a folder with the authors' {name}-{kind}.json."
            )
        return dictionary.load(self.dictionaries / f"{name}-{kind}.json")

    @property
    def encoders(self) -> list[Explainer]:
        return [each for each in self.explainers if not each.can(Capability.KEY_PROJECTION)]

    def record(
        self, where: Sequence[str], paper: Any, plain: np.ndarray, osp: np.ndarray | None = None
    ) -> None:
        row = dict(zip(("table", "model", "method", "arm", "metric", "cuts"), where, strict=True))
        row |= dict(zip(("paper_plain", "paper_osp"), paper or ("", ""), strict=True))
        osp = plain * np.nan if osp is None else osp
        samples = {"plain": plain, "osp": osp, "change": osp - plain}
        found = bootstrap.intervals(samples)
        for name, end in product(samples, ("value", "low", "high")):
            row[f"{name}_{end}".removesuffix("_value")] = found.get(name, {}).get(end, "")
        self.figures.append(row)

    def cells(
        self,
        where: Sequence[str],
        paper: Mapping[str, tuple[float, float]],
        ours: Mapping[tuple[str, str], Change],
        columns: Sequence[tuple[str, str]],
    ) -> list[str]:
        """The columns that are shown. All of the paper's metrics are recorded."""
        for (name, cuts), change in ours.items():
            if name in (*PAPER_METRICS, "pointing"):
                self.record([*where, name, cuts], paper.get(name), *change)
        return [
            _change(paper.get(name) if cuts == "paper" else ours.get((name, cuts)), name != "gap")
            for name, cuts in columns
        ]

    def by_dictionary(self, kind: str, data: Sequence[Dataset]) -> Iterator[str]:
        """Tables A.13 to A.17 on COCO, and 2 and A.4 to A.7 on ImageNet-Segmentation."""
        words = {name: self.words(name, kind, data) for name in DICTIONARIES}
        protocol = "other-object" if kind == "coco" else "absent"
        measured = []
        for explainer in self.explainers:
            arms = {}
            for method in FOUR if explainer in self.encoders else ("daam",):
                for name, own in words.items():
                    options = {"preset": f"{kind}-{name}", "method": method, "osp": OSP(own)}
                    arms[method, name] = explainer.settings(options)
                arms[method, PLAIN] = replace(arms[method, "gemini"], osp=None)
                arms[method, "loose"] = loosened(arms[method, "gemini"])
            samples, limits = photos(data, protocol, self.seed), {"chefercam": self.chefercam_limit}
            measured.append(self.measure(explainer, data, arms, samples, limits=limits))

        mean_number, *numbers = NUMBERS[kind]
        headings = [
            f"Table {n}: {name}" for n, name in zip(numbers, DICTIONARIES.values(), strict=True)
        ]
        headings.append(f"Table {numbers[2]} again, with `max_cosine` at {LOOSE}")
        columns = [("auroc", "paper"), ("auroc", "equal"), *thrice("miou"), *thrice("gap")]
        mean_columns = [("auroc", "paper"), ("auroc", "equal"), ("map", "paper"), ("map", "equal")]
        mean_columns += [*thrice("miou"), *thrice("negative_miou")]
        means, tables = [], []
        for arm, number, heading in zip(
            [*words, "loose"], [*numbers, numbers[2]], headings, strict=True
        ):
            rows, name = [], DICTIONARIES.get(arm, f"Gemini at {LOOSE}")
            for explainer, found in zip(self.explainers, measured, strict=True):
                family, model = explainer.adapter.family, explainer.adapter.name
                theirs, ours = [], []
                for label in (label for label in found.plans if label[1] == arm):
                    theirs.append(published(number, label[0], family))
                    ours.append(found.changes(label))
                    cells = self.cells([number, model, *label], theirs[-1], ours[-1], columns)
                    rows.append([title(label[0], family), *found.extent(label), *cells])
                where = [mean_number, model, "mean", arm]
                cells = self.cells(where, _mean(theirs), _mean(ours), mean_columns)
                means.append([f"{name}, {FAMILIES[family]}", *cells])
            tables += table(heading, ["Method", "Photos", "Changed", *titles(columns)], rows)
        heading = f"Table {mean_number}: the mean over the methods"
        yield from table(heading, ["Dictionary", *titles(mean_columns)], means)
        yield from tables

    def correlations(self, kind: str, data: Sequence[Dataset]) -> Iterator[str]:
        """Table A.3."""
        rows = []
        for explainer in self.encoders:
            options = {"preset": "paper", "osp": False}
            arms = {(m, PLAIN): explainer.settings(options | {"method": m}) for m in FOUR}
            samples = photos(data, "absent", self.seed)
            found = self.measure(explainer, data, arms, samples, Photo.ghosts)
            is_clip = explainer.adapter.family == "clip"
            owners = [number for number, pairs in enumerate(found.pairs) for _ in pairs]
            negatives = [pair.negative for pairs in found.pairs for pair in pairs]
            for (method, _), scores in found.scores.items():
                cosines, *ghosts = np.concatenate(scores).T
                row = [title(method, explainer.adapter.family), f"{len(cosines)}"]
                for name, paper, scored in zip(
                    ("pearson", "spearman"), A3[method], (np.asarray, stats.rankdata), strict=True
                ):
                    row.append(f"{paper:.2f}" if is_clip else "")
                    for what, ghost in zip(("mean_heat", "on_the_object"), ghosts, strict=True):
                        x, y = scored(cosines), scored(ghost)
                        r = _weighted_correlation(x, y, found.weights[:, owners])
                        where = ["A.3", explainer.adapter.name, method, PLAIN, f"{name}_{what}", ""]
                        self.record(where, is_clip and (paper, ""), r)
                        _, p = bootstrap.correlation(x, y, [list(map(str, owners)), negatives])
                        row.append(_interval(r, ".2f", bold=p is not None and p < 0.05))
                rows.append(row)
        header = ["Method", "Pairs"]
        for name in ("Pearson", "Spearman"):
            header += [f"{name}: paper", "mean heat", "share on the object"]
        yield from table("Table A.3: the pair's cosine against the ghost", header, rows)

    def atom_counts(self, kind: str, data: Sequence[Dataset]) -> Iterator[str]:
        """Table A.8."""
        words, counts = self.words("gemini", kind, data), [count for count in A8 if count]
        header = ["Atoms", "Paper"]
        columns = [["Plain", *(f"{count}" for count in counts), "Changed"]]
        columns.append([f"{A8[0]:.1f}", *(f"{A8[count] - A8[0]:+.1f}" for count in counts), ""])
        for explainer in self.encoders:
            variants = _by_limit(explainer, "legrad", kind, words)
            arms = {("legrad", PLAIN): replace(variants["paper"], osp=None)} | {
                ("legrad", f"{name} {count}"): replace(each, osp=replace(each.osp, max_atoms=count))
                for name, each in variants.items()
                for count in counts
            }
            found = self.measure(explainer, data, arms, photos(data, "absent", self.seed))
            auroc = {
                arm: resampled(scores, AT_SETTINGS, found.weights)["auroc"]
                for (_, arm), scores in found.scores.items()
            }
            family, plain = explainer.adapter.family, auroc[PLAIN]
            for name, each in variants.items():
                header.append(f"{FAMILIES[family]} at {each.osp.max_cosine}")
                columns.append([_interval(plain, ".1f", bold=False)])
                for count in counts:
                    arm, paper = f"{name} {count}", family == "clip" and (A8[0], A8[count])
                    where = ["A.8", explainer.adapter.name, "legrad", arm, "auroc", ""]
                    self.record(where, paper, plain, auroc[arm])
                    columns[-1].append(_interval(auroc[arm] - plain))
                columns[-1].append(f"{found.changed(('legrad', arm)):.0f}%")
            heading = (
                f"Table A.8: LeGrad's AUROC by the number of atoms, on {len(found.pairs)} photos"
            )
        if self.encoders:
            yield from table(heading, header, list(zip(*columns, strict=True)))

    def faithfulness(self, kind: str, data: Sequence[Dataset]) -> Iterator[str]:
        """Table A.9, for each photo's largest class: an ImageNet photo has one."""
        words, rows = self.words("gemini", kind, data), []
        for explainer in self.encoders:
            arms, family = {}, explainer.adapter.family
            for method in FOUR:
                variants = _by_limit(explainer, method, kind, words)
                arms[method, PLAIN] = replace(variants["paper"], osp=None)
                arms |= {(method, name): each for name, each in variants.items()}
            samples = (
                (sample, [max(pairs, key=lambda pair: sample.masks[pair.positive].sum())])
                for sample, pairs in photos(data, "absent", self.seed)
            )
            score = partial(Photo.faithfulness, steps=self.steps)
            limits = dict.fromkeys(FOUR, self.faithfulness_limit)
            found = self.measure(explainer, data, arms, samples, score, limits)
            areas = {
                label: _with_difference(100 * found.weights @ np.concatenate(scores) / len(scores))
                for label, scores in found.scores.items()
            }
            for method in FOUR:
                plain, theirs = areas[method, PLAIN], _with_difference(np.array(A9[method]))
                paper = [family == "clip" and tuple(each) for each in theirs]
                row = [title(method, family), _change(paper[2], digits=2)]
                row.append(_interval(plain[2], ".2f", bold=False))
                for arm in variants:
                    own, names = areas[method, arm], ("insertion", "deletion", "difference")
                    for name, *figures in zip(names, paper, plain, own, strict=True):
                        self.record(
                            ["A.9", explainer.adapter.name, method, arm, name, ""], *figures
                        )
                    row.append(f"{found.changed((method, arm)):.0f}%")
                    row.append(_interval(own[2] - plain[2], "+.2f"))
                rows.append(row)
            size = f"{self.steps} steps on {len(found.pairs)} photos"
        if rows:
            header = ["Method", "Paper", "Plain"]
            limits = {"paper": "Table A.18's limit", "coco": "Table A.19's", "loose": LOOSE}
            for arm in variants:
                header += [f"At {limits[arm]}: changed", "OSP"]
            yield from table(f"Table A.9: insertion less deletion, {size}", header, rows)


def _by_limit(explainer: Explainer, method: str, kind: str, words: Any) -> dict[str, Settings]:
    """Tables A.8 and A.9 are from ImageNet-Segmentation, so on COCO its limit is tried too."""
    options = {"method": method, "osp": OSP(words)}
    base = explainer.settings(options | {"preset": "imagenet-seg-gemini"})
    variants = {"paper": base}
    if kind == "coco":
        limit = explainer.settings(options | {"preset": "coco-gemini"}).osp.max_cosine
        variants["coco"] = loosened(base, limit)
    return variants | {"loose": loosened(base)}


def loosened(settings: Settings, limit: float = LOOSE) -> Settings:
    return replace(settings, osp=replace(settings.osp, max_cosine=limit))


def _with_difference(areas: np.ndarray) -> np.ndarray:
    """[n, 2] to insertion, deletion and their difference: [3, n]."""
    insertion, deletion = areas.T
    return np.stack([insertion, deletion, insertion - deletion])


def _weighted_correlation(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum(1, keepdims=True)
    dx, dy = (each - (shares @ each)[:, None] for each in (x, y))
    xy, xx, yy = ((shares * each).sum(1) for each in (dx * dy, dx * dx, dy * dy))
    return xy / np.sqrt(np.where(xx * yy > 0, xx * yy, np.nan))


def _mean(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    return {key: tuple(np.mean([row[key] for row in rows], 0)) for key in rows[0]}


def _interval(values: np.ndarray, form: str = "+.1f", bold: bool | None = None) -> str:
    """By default, bold where the interval leaves out zero."""
    if not np.nan_to_num(values).any():
        return "0"
    value, low, high = values[0], *np.nanpercentile(values[1:], [2.5, 97.5])
    stars = "**" * int(low * high > 0 if bold is None else bold)
    return f"{stars}{value:{form}}{stars} [{low:z{form.lstrip('+')}}, {high:z{form.lstrip('+')}}]"


def _change(figures: Any, with_plain: bool = True, digits: int = 1) -> str:
    """The plain map's figure and OSP's change, with its interval if the figures are ours."""
    if not figures:
        return ""
    plain, osp = map(np.atleast_1d, figures)
    change = _interval(osp - plain) if len(plain) > 1 else f"{osp[0] - plain[0]:+.{digits}f}"
    return f"{plain[0]:.{digits}f}, {change}" if with_plain else change


def thrice(name: str) -> list[tuple[str, str]]:
    return [(name, cuts) for cuts in ("paper", "authors'", "equal")]


def titles(columns: Sequence[tuple[str, str]]) -> list[str]:
    def one(name: str, cuts: str) -> str:
        if cuts == "paper":
            return f"{TITLES[name].removeprefix('Paired ').removesuffix(' improvement')}: paper"
        if (name, "paper") not in columns:
            return f"{TITLES[name].removeprefix('Paired ')}: ours"
        return f"ours, {cuts} cuts" if (name, "authors'") in columns else "ours"

    return [one(*column) for column in columns]


def title(method: str, family: str) -> str:
    return f"{METHODS[method].title}, {FAMILIES[family]}"


def table(heading: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"### {heading}", "", *markdown_table(header, rows), ""]
