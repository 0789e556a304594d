"""The OSP paper's tables, with our figures beside its own, for whichever data is given.

    python bench/paper.py --coco coco coco-more --dictionaries dictionaries --out tables

Run it again to resume, or to add photos with a larger limit. See docs/reproduction.md.
"""

import argparse
import sys
import warnings
from pathlib import Path

from paper_parts import parts
from paper_scores import Store
from paper_tables import NUMBERS, Tables
from unghost import Explainer, UnghostError, UnghostWarning
from unghost._utils.storage import write_csv
from unghost.data.datasets import open_dataset

MODELS = ("open_clip:ViT-B-16/laion2b_s34b_b88k", "open_clip:ViT-B-16-SigLIP/webli")
ON_ONE_DATASET = {"A.3": Tables.correlations, "A.8": Tables.atom_counts, "A.9": Tables.faithfulness}
TABLES = ("2", *ON_ONE_DATASET, "A.11", "A.13")


def count(text: str) -> int:
    if (number := int(text)) < 2:
        raise argparse.ArgumentTypeError("must be 2 or more")
    return number


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, every = parser.add_argument, {"type": count, "default": sys.maxsize, "metavar": "N"}
    add("--imagenet-seg", nargs=1, default=[], metavar="FILE", help="for 2 and A.3 to A.9")
    add("--coco", nargs="+", default=[], metavar="DATASET", help="for A.13 to A.17, pooled")
    add("--parts", nargs="+", default=[], metavar="DATASET", help="for A.11, one table each")
    add("--dictionaries", type=Path, help="has gemini-coco.json, gpt-oss-imagenet-seg.json...")
    add("--model", action="append", help="repeat it for several; by default the paper's two")
    add("--only", nargs="+", choices=TABLES, default=TABLES, help="2 has A.4-7, A.13 has A.14-17")
    add("--limit", **every, help="the most photos for any table")
    add("--chefercam-limit", **every, help="the most for CheferCAM under 2 and A.13: it is slow")
    add("--faithfulness-limit", **every, help="the most for A.9, which is slower still")
    add("--steps", type=count, default=20, help="of insertion and deletion")
    add("--size", type=count, help="of the input, in place of the paper's 224 or 448 pixels")
    add("--seed", type=int, default=0)
    add("--out", type=Path, required=True, help="gets tables.md, figures.csv and scores.sqlite")
    arguments = parser.parse_args(words)
    if not (arguments.imagenet_seg or arguments.coco or arguments.parts):
        parser.error("give --imagenet-seg, --coco or --parts")
    return arguments


def main(words: list[str] | None = None) -> None:
    arguments = parse(words)
    given = {"imagenet-seg": arguments.imagenet_seg, "coco": arguments.coco}
    data = {kind: list(map(open_dataset, paths)) for kind, paths in given.items() if paths}
    if len({dataset.classes for dataset in data.get("coco", ())}) > 1:
        raise UnghostError("The datasets of --coco are pooled, so they need the same classes.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    tables = Tables(
        [Explainer.from_pretrained(name) for name in arguments.model or MODELS],
        Store(arguments.out / "scores.sqlite"),
        arguments.dictionaries,
        arguments.limit,
        arguments.chefercam_limit,
        arguments.faithfulness_limit,
        arguments.steps,
        arguments.size,
        arguments.seed,
    )
    jobs = [tables.by_dictionary(k, d) for k, d in data.items() if NUMBERS[k][0] in arguments.only]
    if data:  # the first is ImageNet-Segmentation if that was given, as in the paper
        first = next(iter(data.items()))
        jobs += [job(tables, *first) for n, job in ON_ONE_DATASET.items() if n in arguments.only]
    if "A.11" in arguments.only:
        jobs += [parts(tables, open_dataset(path)) for path in arguments.parts]
    lines = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "OSP left", UnghostWarning)  # the tables count those
        for job in jobs:
            for line in job:
                print(line, flush=True)
                lines.append(line)
    (arguments.out / "tables.md").write_text("\n".join(lines), encoding="utf-8")
    write_csv(arguments.out / "figures.csv", tables.figures)


if __name__ == "__main__":
    try:
        main()
    except UnghostError as error:
        sys.exit(str(error))
