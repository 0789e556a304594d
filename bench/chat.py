"""A chat model's grounding and maps: the tables of docs/chat-evaluation.md.

    python bench/chat.py DATA [--work FOLDER] [--part 1/2] [--first N] [--out FOLDER]

DATA has the folder coco-more: see docs/results.md. By file name, the first, third and so on of its
photos are reported on, and the others were tuned on. Forced names take the reporting half, which
comes first. Own captions take all photos, and are also given for that half alone.

Finished work is kept in --work, and a new start goes on from there. To share the work, start
--part 1/2 and --part 2/2 side by side, and then run once more without --part for the tables.
"""

import argparse
from functools import partial
from pathlib import Path

from unghost.chat.explainer import DEFAULT_MODEL, ChatExplainer
from unghost.evaluation import evaluate_chat, open_dataset
from unghost.evaluation.chat import MAX_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS)
    parser.add_argument("--method", action="append", help="By default all. Repeat for more.")
    parser.add_argument("--work", type=Path, default=Path("chat-bench"))
    parser.add_argument("--part", help="Do a share of the photos, such as 1/2. Prints nothing.")
    parser.add_argument("--first", type=int, help="Only so many photos, the reporting half first.")
    parser.add_argument("--out", type=Path, help="Save the results, with their rows, here.")
    arguments = parser.parse_args()
    part, parts = map(int, (arguments.part or "1/1").split("/"))
    if not 1 <= part <= parts:
        parser.error("--part is a share, such as 1/2 or 2/2")

    dataset = open_dataset(arguments.data / "coco-more")
    ids = sorted(dataset.ids)
    photos = [*ids[::2], *ids[1::2]][: arguments.first][part - 1 :: parts]
    reporting = [photo for photo in photos if photo in ids[::2]]
    evaluate = partial(
        evaluate_chat,
        ChatExplainer.from_pretrained(arguments.model, dtype="float32"),
        dataset,
        methods=arguments.method,
        max_tokens=arguments.max_tokens,
        work=arguments.work,
    )
    jobs = {"reporting": (reporting, ["forced", "own"]), "all": (photos, ["own"])}
    for name, (chosen, protocols) in jobs.items():
        result = evaluate(photos=chosen, protocols=protocols)
        if not arguments.part:
            print(f"Photos: {name}", result.table(), sep="\n\n", flush=True)
            if arguments.out:
                result.save(arguments.out / name)


if __name__ == "__main__":
    main()
