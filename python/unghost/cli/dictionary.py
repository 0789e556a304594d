"""`unghost dictionary`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unghost._utils import checks
from unghost._utils.claims import claim_file
from unghost._utils.errors import UnghostError
from unghost.cli.options import JsonFlag, PromptFlags, with_flag_groups, without_flags
from unghost.cli.printing import print_json, print_line, print_table

if TYPE_CHECKING:
    from unghost.dictionary import Dictionary

# Each strategy's function, the flags that it needs, and the others that it takes.
_STRATEGIES = {
    "classes": ("from_classes", (), ()),
    "wordnet": ("from_wordnet", (), ("include_classes", "per_relation")),
    "llm": ("from_llm", ("url", "model"), ("api_key_env", "timeout", "attempts", "concurrency")),
    "local": ("from_local_model", ("model",), ("device", "dtype", "allow_pickle", "attempts")),
}
_MOST_ROWS = 100
_SAMPLE = 5


@dataclass
class StrategyFlags:
    include_classes: Annotated[
        bool | None, Option(help="wordnet: the other classes are distractors too (the default).")
    ] = None
    per_relation: Annotated[int | None, Option(help="wordnet: the most words a relation.")] = None
    url: Annotated[str | None, Option(help="llm: an OpenAI-compatible API's base URL.")] = None
    model: Annotated[
        str | None, Option(help="llm: its name on the server. local: a hub name or a folder.")
    ] = None
    api_key_env: Annotated[
        str | None, Option(help="llm: the variable with the key. By default, UNGHOST_API_KEY.")
    ] = None
    timeout: Annotated[float | None, Option(help="llm: seconds to wait for a reply (120).")] = None
    concurrency: Annotated[int | None, Option(help="llm: requests at a time (4).")] = None
    attempts: Annotated[
        int | None, Option(help="llm, local: the most times to ask one question (3, 6).")
    ] = None
    device: Annotated[str | None, Option(help="local: cpu, cuda or mps.")] = None
    dtype: Annotated[str | None, Option(help="local: float32, float16 or bfloat16.")] = None
    allow_pickle: Annotated[
        bool | None,
        Option("--allow-pickle", help="local: accept weights that are not safetensors."),
    ] = None

    def options(self, strategy: str) -> dict[str, Any]:
        checks.one_of(strategy, _STRATEGIES, "strategy")
        _, needed, optional = _STRATEGIES[strategy]
        given = {name: value for name, value in vars(self).items() if value is not None}
        if unused := [name for name in given if name not in needed + optional]:
            raise UnghostError(
                f"--strategy {strategy} does not use {_flags(unused)}: drop that, or choose "
                "another strategy."
            )
        if lacking := [name for name in needed if name not in given]:
            raise UnghostError(f"--strategy {strategy} needs {_flags(lacking)}: see --help.")
        return given


@without_flags("query")
@with_flag_groups
def dictionary(
    *,
    prompts: PromptFlags,
    dataset: Annotated[str | None, Option(help="Take the classes of this dataset.")] = None,
    strategy: Annotated[str, Option(help="classes, wordnet, llm or local.")] = "classes",
    flags: StrategyFlags,
    out: Annotated[Path, Option(help="The file to write.")] = Path("dictionary.json"),
    as_json: JsonFlag = False,
) -> None:
    """Make a dictionary of distractors for a set of classes."""
    import unghost.dictionary
    from unghost.dictionary.distractors import is_saved_dictionary

    options = flags.options(strategy)
    classes = _classes(prompts, dataset)
    out = Path(os.path.expanduser(out))
    with claim_file(out, is_saved_dictionary) as scratch:
        made = getattr(unghost.dictionary, _STRATEGIES[strategy][0])(classes, **options)
        made.save(scratch)
    if as_json:
        summary = {"file": str(out), "targets": len(made), "shared": len(made.shared)}
        print_json(summary | made.provenance)
    else:
        _print_summary(made, out)


def _flags(names: list[str]) -> str:
    return " and ".join("--" + name.replace("_", "-") for name in names)


def _classes(prompts: PromptFlags, dataset: str | None) -> list[str]:
    if bool(prompts.prompt or prompts.prompts_file) == (dataset is not None):
        raise UnghostError("Give the classes either with -p or --prompts-file, or with --dataset.")
    if dataset is None:
        return prompts.read()
    from unghost.data.datasets import open_dataset

    return list(open_dataset(dataset).classes)


def _print_summary(made: "Dictionary", out: Path) -> None:
    provenance = made.provenance
    senses = provenance.get("senses", {})
    rows = [
        (target, str(len(words)), _remark(words, senses.get(target)))
        for target, words in made.entries.items()
        if words
    ]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [("...", "", "")]
    rows += [(target, "0", reason) for target, reason in provenance["missing"].items()]
    if rows:
        print_table(("target", "own words", "sense" if senses else "such as"), rows)
    print_line(f"Wrote {out}: {len(made)} targets, {len(made.shared)} shared words")


def _remark(words: tuple[str, ...], sense: dict[str, str] | None) -> str:
    return f"{sense['synset']}: {sense['gloss'][:60]}" if sense else ", ".join(words[:_SAMPLE])
