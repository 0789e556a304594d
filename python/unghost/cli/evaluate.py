"""`unghost evaluate` and `unghost tune`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from unghost._utils.claims import claim_file
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, is_url
from unghost.cli.chat_flags import CHAT_METHOD_HELP, ChatFlags
from unghost.cli.concept_flags import only_given
from unghost.cli.options import (
    METHOD_HELP,
    DatasetFlags,
    JsonFlag,
    MapFlags,
    ModelFlags,
    PairFlags,
    RayFlags,
    numbers,
    with_flag_groups,
)
from unghost.cli.printing import note, print_json, print_line, print_table
from unghost.data.accounts import account

if TYPE_CHECKING:
    from unghost.attribution.presets import Options
    from unghost.data.datasets import Dataset
    from unghost.evaluation import ChatEvaluation, Evaluation

DatasetArgument = Annotated[str, Argument(help="A labelled dataset: a file, a folder or a URL.")]


@dataclass
class AskingFlags:
    question: Annotated[
        str | None, Option(help="With --chat: what to ask. By default, 'Describe this image.'")
    ] = None
    max_tokens: Annotated[
        int | None, Option(min=1, help="With --chat: where a caption is cut off (128).")
    ] = None
    split_photos: Annotated[
        bool | None,
        Option("--split-photos", help="With --chat: show each photo in parts too. It is slower."),
    ] = None

    def arguments(self) -> dict[str, Any]:
        names = {"question": self.question, "max_tokens": self.max_tokens}
        return only_given(names | {"split": self.split_photos})


@with_flag_groups
def evaluate(
    dataset: DatasetArgument,
    layout: DatasetFlags,
    pairs: PairFlags,
    model: ModelFlags,
    maps: MapFlags,
    cluster: RayFlags,
    asking: AskingFlags,
    chat: Annotated[
        bool, Option("--chat", help="Measure a chat model's grounding. By default, SmolVLM-256M's.")
    ] = False,
    method: Annotated[
        list[str] | None,
        Option(help=f"{METHOD_HELP} With --chat, all, or {CHAT_METHOD_HELP} Repeat for more."),
    ] = None,
    protocol: Annotated[
        list[str] | None,
        Option(help="absent, other-object or nearest; with --chat, forced or own. Default: all."),
    ] = None,
    control: Annotated[
        list[str] | None,
        Option(help="random-atoms, random-weights or vocabulary-mean. Repeat for more."),
    ] = None,
    within: Annotated[
        str | None, Option(help="For segment: the whole that the classes are parts of.")
    ] = None,
    cut: Annotated[
        str | None, Option(help="Thresholds: cross-validated (the default), settings or paper.")
    ] = None,
    faithfulness_steps: Annotated[
        int, Option(help="Steps of insertion and deletion, which are slow. The paper has 20.")
    ] = 0,
    out: Annotated[str, Option(help="The folder or URL to write to.")] = "unghost-evaluation",
    as_json: JsonFlag = False,
) -> None:
    """Measure plain and OSP maps, presence and segment, or a chat model, against a dataset."""
    if chat:
        others = {"control": control or None, "within": within, "cut": cut, **vars(maps)}
        others |= {"faithfulness_steps": faithfulness_steps or None, "negatives": pairs.negatives}
        others |= vars(cluster)
        _refuse(others, "--chat has no use for {}: leave it out.")
        arguments = pairs.arguments() | asking.arguments()
        arguments |= {"methods": method or None, "protocols": protocol or None}
        _evaluate_chat(ChatFlags(**vars(model)), layout.open(dataset), arguments, out, as_json)
        return
    _refuse(vars(asking), "{} is for a chat model: add --chat, or leave it out.")

    from unghost import evaluation
    from unghost.attribution.explainer import DeferredExplainer

    options, opened = options_for_each(maps, method), layout.open(dataset)
    work = partial(
        evaluation.evaluate,
        DeferredExplainer(model.load),
        opened,
        methods=method,
        protocols=protocol or None,
        controls=control or (),
        within=within,
        cut=cut,
        faithfulness_steps=faithfulness_steps,
        **pairs.arguments(),
        **cluster.arguments(),
        **options,
    )
    _evaluate_into(out, work, as_json)


@with_flag_groups
def tune(
    dataset: DatasetArgument,
    layout: DatasetFlags,
    pairs: PairFlags,
    model: ModelFlags,
    maps: MapFlags,
    method: Annotated[str | None, Option(help=METHOD_HELP)] = None,
    objective: Annotated[
        str | None,
        Option(
            help="gap (Eq. 49; the default), miou, auroc, map, accuracy, pointing, hallucination."
        ),
    ] = None,
    protocol: Annotated[
        str | None, Option(help="absent (the default), other-object or nearest.")
    ] = None,
    atom_counts: Annotated[str | None, Option(help="Candidates for max-atoms: 2,4,8.")] = None,
    cosine_limits: Annotated[str | None, Option(help="Candidates for max-cosine: 0.8,0.9.")] = None,
    betas: Annotated[str | None, Option(help="Candidates for DAAM's beta: 0.1,0.5.")] = None,
    ablation: Annotated[
        bool, Option("--ablation", help="Do not tune: report each of the atom counts.")
    ] = False,
    out: Annotated[
        str | None,
        Option(help="By default unghost-preset.json, or the folder unghost-ablation (or a URL)."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search the threshold, max-atoms and max-cosine on 20 images (--limit), and write a preset.

    With --method chili, fit its head weights first.
    """
    from unghost import evaluation
    from unghost.attribution.explainer import DeferredExplainer

    options, opened = maps.options(method), layout.open(dataset)
    explainer = DeferredExplainer(model.load)
    arguments: dict[str, Any] = pairs.arguments() | only_given({"protocol": protocol})
    arguments["atom_counts"] = numbers(atom_counts, int, "--atom-counts")
    if ablation:
        if objective or cosine_limits or betas:
            raise UnghostError(
                "--ablation searches nothing: drop --objective, --cosine-limits and --betas."
            )
        work = partial(evaluation.ablate, explainer, opened, **arguments, **options)
        _evaluate_into(out or "unghost-ablation", work, as_json)
        return
    if is_url(out := out or "unghost-preset.json"):
        raise UnghostError("A preset is a file on this machine: give --out a path, not a URL.")
    arguments["cosine_limits"] = numbers(cosine_limits, float, "--cosine-limits")
    arguments["betas"] = numbers(betas, float, "--betas")
    with claim_file(out) as scratch:
        tuning = evaluation.tune(
            explainer, opened, objective=objective or "gap", **arguments, **options
        )
        tuning.save(scratch)
    content = tuning.to_dict()
    if as_json:
        print_json(content)
    else:
        if trials := content["trials"][:10]:
            print_table(list(trials[0]), [[_cell(v) for v in trial.values()] for trial in trials])
        if "probes" in content:
            negatives = f" The negatives were {content['protocol']}." if trials else ""
            print_line(f"The head weights were fitted on {content['probes']} masks.{negatives}")
        for line in account(content):
            print_line(line)
    note(f"Wrote {out}. These gains are optimistic: measure with unghost evaluate --preset {out}")


def options_for_each(maps: MapFlags, methods: list[str] | None) -> "Options":
    """The options that several methods share, checked against every one."""
    checked = [maps.options(each) for each in methods] if methods else [maps.options()]
    return checked[0] | {"method": None}


def _cell(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _evaluate_into(folder: str, work: Callable[[], "Evaluation"], as_json: bool) -> None:
    from unghost.evaluation.result import claim

    with claim(folder) as scratch:
        result = work()
        result.save(scratch)
    _print(result, as_json)
    note(f"Wrote the table, JSON, rows, maps and plots to {Storage(folder)}")


def _evaluate_chat(
    model: ChatFlags, dataset: "Dataset", arguments: dict[str, Any], out: str, as_json: bool
) -> None:
    from unghost.concepts.work import work_folder_for
    from unghost.evaluation.chat import ChatJob
    from unghost.evaluation.chat_result import claim

    job, storage = ChatJob(dataset, **arguments), Storage(out)
    with claim(out) as scratch:
        result = job.run(model.load(), work_folder_for(storage))
        result.save(scratch)
    _print(result, as_json)
    note(f"Wrote the table, JSON and rows to {storage}")


def _print(result: "Evaluation | ChatEvaluation", as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        for line in result.table().splitlines():
            print_line(line)


def _refuse(flags: dict[str, Any], message: str) -> None:
    if given := next(iter(only_given(flags)), None):
        raise UnghostError(message.format("--" + given.replace("_", "-")))
