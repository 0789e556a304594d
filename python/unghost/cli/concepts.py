"""`unghost concepts`: discover, explain, evaluate and distractors."""

import posixpath
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from unghost._utils.claims import claim_file, claim_folder
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, write_atomically
from unghost.cli.concept_flags import ChatModelFlags, DiscoveryFlags, RunFlags, only_given
from unghost.cli.options import ImageRootFlag, JsonFlag, RayFlags, with_flag_groups
from unghost.cli.printing import note, print_json, print_line, print_table

app = typer.Typer(rich_markup_mode=None, help="Find the concepts in a chat model, and use them.")
FolderArgument = Annotated[str, Argument(help="A folder or URL that `concepts discover` wrote.")]
_SOURCES = "A folder, a glob, image files, tar shards, a manifest or a COCO file."


@app.command()
@with_flag_groups
def discover(
    images: Annotated[list[str], Argument(help=_SOURCES)],
    discovery: DiscoveryFlags,
    model: ChatModelFlags,
    run: RunFlags,
    cluster: RayFlags,
    image_root: ImageRootFlag = None,
    prompt: Annotated[str, Option(help="The guided prompt: yes-no, or P1 to P4.")] = "yes-no",
    pipeline: Annotated[str, Option(help="cgdl, or the baseline cox-lmm.")] = "cgdl",
    decomposer: Annotated[str, Option(help="semi-nmf, sae or simple.")] = "semi-nmf",
    atoms: Annotated[int | None, Option(help="The size of cox-lmm's dictionary.")] = None,
    out: Annotated[
        str, Option(help="The folder or URL to write to. A stopped job resumes.")
    ] = "unghost-concepts",
    as_json: JsonFlag = False,
) -> None:
    """Find concept vectors in unlabelled images, and write an atlas of them."""
    from unghost import concepts
    from unghost.concepts.dictionary import ATLAS_FILE, FILES

    storage = Storage(out)
    with claim_folder(out, FILES, record=False) as scratch:
        found = concepts.discover(
            images if len(images) > 1 else images[0],
            image_root=image_root,
            prompt=prompt,
            pipeline=pipeline,
            decomposer=decomposer,
            atoms=atoms,
            **discovery.arguments(storage),
            **cluster.arguments(),
            **only_given(vars(model) | vars(run)),
        )
        found.save(scratch)
    content = found.to_dict()
    if as_json:
        print_json(content)
    else:
        rows = [
            (c["name"], str(c["positives"]), str(c["negatives"]), ", ".join(c["words"][:8]))
            for c in content["concepts"]
        ]
        rows += [(name, "", "", f"({why})") for name, why in content["missing"].items()]
        print_table(("concept", "yes", "no", "words"), rows)
    note(
        f"Wrote the dictionary to {storage}. Browse it: {posixpath.join(str(storage), ATLAS_FILE)}"
    )


@app.command()
@with_flag_groups
def explain(
    folder: FolderArgument,
    model: ChatModelFlags,
    images: Annotated[list[str] | None, Argument(help=_SOURCES)] = None,
    image_root: ImageRootFlag = None,
    text: Annotated[str | None, Option(help="What it is asked: by default, what it sees.")] = None,
    answer: Annotated[str | None, Option(help="Attribute this answer, not its own.")] = None,
    max_tokens: Annotated[int, Option(help="Where its answer is cut.")] = 24,
    figure: Annotated[Path | None, Option(help="Draw the crops and tokens in this PNG.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Attribute the model's answer to concepts, for each image, a text, or both."""
    from unghost.data.sources.opening import names_one_image

    images = images or []
    if image_root or len(images) > 1 or not all(map(names_one_image, images)):
        if figure is not None:
            raise UnghostError("--figure draws one image: give one image file, or drop it.")
        results = model.open(folder).explain_many(
            images, text, answer=answer, max_tokens=max_tokens, image_root=image_root
        )
        if as_json:
            print_json([{"image": name} | result.to_dict() for name, result in results])
        else:
            rows = [(name, each.answer, _best(each.to_dict())) for name, each in results]
            print_table(("image", "answer", "concepts"), rows)
        return
    image = images[0] if images else None
    with nullcontext() if figure is None else claim_file(figure, flag="--figure") as scratch:
        result = model.open(folder).explain(image, text, answer=answer, max_tokens=max_tokens)
        if scratch is not None:
            write_atomically(scratch, result.png())
    if as_json:
        print_json(result.to_dict())
    else:
        _print_explanation(result.to_dict())


def _print_explanation(content: dict[str, Any]) -> None:
    print_line(content["answer"])
    print_line("")
    best = [
        (e["name"], f"{e['score']:.2f}", ", ".join(e["words"][:5]), _first_crop(e["crops"]))
        for e in content["ranking"]
    ]
    if content["concept"] is None:
        print_line(f"{_best(content).capitalize()}.")
    else:
        print_table(("concept", "score", "words", "nearest crop"), best)
    for part in ("phrase", "token"):
        print_line("")
        rows = [(each["text"], _best(each)) for each in content[f"{part}s"]]
        print_table((part, "concepts"), rows)


def _best(part: dict[str, Any]) -> str:
    from unghost.concepts.explanation import NO_FIT

    if part["concept"] is None:
        return NO_FIT
    return ", ".join(f"{e['name']} {e['score']:.2f}" for e in part["ranking"] if e["score"] > 0)


def _first_crop(crops: list[dict[str, Any]]) -> str:
    return f"{crops[0]['image']} {crops[0]['box']}" if crops else ""


@app.command()
@with_flag_groups
def evaluate(
    dataset: Annotated[
        str, Argument(help="Class folders or a glob of them, a manifest, or a dataset with masks.")
    ],
    discovery: DiscoveryFlags,
    model: ChatModelFlags,
    run: RunFlags,
    dictionary: Annotated[
        list[str] | None, Option(help="Measure this saved one, and discover none. Repeatable.")
    ] = None,
    pipeline: Annotated[list[str] | None, Option(help="cgdl, cox-lmm. By default, both.")] = None,
    decomposer: Annotated[list[str] | None, Option(help="By default, all three.")] = None,
    prompt: Annotated[list[str] | None, Option(help="Repeat for the prompt ablation.")] = None,
    train: Annotated[str | None, Option(help="Discover in these images, not in a split.")] = None,
    test_share: Annotated[float | None, Option(help="Held out of each class (0.5).")] = None,
    images: Annotated[Path | None, Option(help="Where the dataset's images are.")] = None,
    split: Annotated[str | None, Option(help="Its split, such as val.")] = None,
    clip_model: Annotated[str | None, Option(help="For CLIPScore; SigLIP B/16.")] = None,
    bert_model: Annotated[str | None, Option(help="For BERTScore; RoBERTa base.")] = None,
    limit: Annotated[int | None, Option(help="Measure on this many images.")] = None,
    out: Annotated[
        str, Option(help="The folder or URL to write to. A stopped job resumes.")
    ] = "unghost-concept-evaluation",
    as_json: JsonFlag = False,
) -> None:
    """Compare CGDL with its baselines on labelled images, or measure saved dictionaries."""
    from unghost import concepts
    from unghost.concepts.results import FILES

    storage = Storage(out)
    shared = only_given(vars(run) | dict(clip_model=clip_model, bert_model=bert_model, limit=limit))
    shared |= {"images": images, "split": split}
    lists: dict[str, Any] = {"pipelines": pipeline, "decomposers": decomposer, "prompts": prompt}
    variants = only_given(lists | {"train": train, "test_share": test_share})
    if dictionary and (variants or discovery != DiscoveryFlags()):
        raise UnghostError("--dictionary discovers nothing: drop the flags of discovery.")
    with claim_folder(out, FILES if dictionary else (*FILES, "dictionaries")) as scratch:
        if dictionary:
            listed = [model.open(dictionary[0]), *map(concepts.load, dictionary[1:])]
            result = concepts.evaluate(listed, dataset, **shared)
        else:
            arguments = discovery.arguments(storage) | only_given(vars(model))
            result = concepts.compare(dataset, **variants, **shared, **arguments)
            names = [each["title"].replace(", ", "_") for each in result.to_dict()["results"]]
            for name, found in zip(names, result.dictionaries, strict=True):
                found.save(scratch / "dictionaries" / name)
        result.save(scratch)
    if as_json:
        print_json(result.to_dict())
    else:
        for line in result.table().splitlines():
            print_line(line)
    note(f"Wrote the table, JSON, rows and curves to {storage}")


@app.command()
def distractors(
    folder: FolderArgument,
    out: Annotated[Path, Option(help="The file to write.")] = Path("distractors.json"),
) -> None:
    """Write the concepts that share images with each concept, as a --dictionary for OSP."""
    with claim_file(out) as scratch:
        made = ChatModelFlags().open(folder).distractors()
        made.save(scratch)
    print_table(("concept", "distractors"), [(name, ", ".join(made[name][:8])) for name in made])
    note(f"Wrote {out}. Use it: unghost explain IMAGE -p PROMPT --dictionary {out}")
