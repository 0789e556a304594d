"""An audit: the job of judging each phrase that is said of every image."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from importlib.resources import files

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost.chat.explainer import DEFAULT_QUESTION, MAX_TOKENS, ChatExplainer, Request
from unghost.chat.explanation import GROUNDED
from unghost.chat.methods import DEFAULT_METHOD, METHODS
from unghost.data.sources import Columns, SourceLike, TextColumns, open_source
from unghost.models.lvlm import Question
from unghost.runs import manifest, shards
from unghost.runs.audit_folder import Audit
from unghost.runs.auditor import Auditor, Interview, Orders
from unghost.runs.driver import Job, Prepared, Schedule, describe_model

_SHARD_SIZE, _BATCH_SIZE = 64, 8
# All that decides which words are judged, and as what.
PHRASE_RULES = (
    *(f"chat/{name}.py" for name in ("phrases", "grammar", "owners", "words")),
    *(f"chat/{name}_classes.txt" for name in ("word", "wordnet")),
    *(f"data/lexicon.{suffix}" for suffix in ("py", "tsv")),
)


def audit(
    explainer: ChatExplainer,
    images: SourceLike,
    questions: str | Iterable[str] | None = None,
    *,
    out: Location,
    answer_column: str | None = None,
    question_column: str | None = None,
    image_root: Location | None = None,
    image_column: str | None = None,
    method: str = DEFAULT_METHOD,
    max_tokens: int = MAX_TOKENS,
    split: bool = False,
    prune: bool = False,
    keep_maps: int | None = None,
    shard_size: int | None = None,
    batch_size: int | None = None,
    ray: bool | str = False,
    workers: int | None = None,
) -> Audit:
    """Judge each phrase of what is said of every image. The same call resumes, as `run` does.

    Args:
        explainer: The chat model.
        images: A folder, a glob, a list of paths, a manifest, a COCO file, or WebDataset or Parquet
            shards, here or at a URL; or an object of the datasets library.
        questions: For every image. By default, "Describe this image."
        out: A folder, or a URL that fsspec or pyarrow writes.
        answer_column: Judge the texts in this column of a manifest, or under this key of a COCO
            file's annotations, and not the model's own answers: "caption".
        question_column: Likewise, each image's own questions, in place of `questions`.
        image_root: Where the images of a manifest or a COCO file are, if not beside it.
        image_column: For Parquet with images and for objects, where the columns' names do not tell.
        method: As for `ChatExplainer.explain`.
        max_tokens: Likewise.
        split: Likewise.
        prune: Drop the rows of finished images that the input no longer has, and do not refuse.
        keep_maps: Store the maps of only this many phrases for each image, the most doubtful.
        shard_size: Images in a shard, which is the most that a kill can cost. By default 64.
        batch_size: Images that are held, and answers that are generated, at once. By default 8.
        ray: Spread the shards over a Ray cluster: `True`, or an address.
        workers: How many actors. By default one for each GPU, or else each node.
    """
    if not isinstance(explainer, ChatExplainer):
        raise UnghostError("audit takes the model first: unghost.ChatExplainer.from_pretrained().")
    checks.flag(split, "split")
    texts = TextColumns(question_column, answer_column)
    asked = _questions(questions, texts)
    for question in asked or [DEFAULT_QUESTION]:
        Request.checked(question, None, None, method, max_tokens)
    interview = Interview(list(dict.fromkeys(asked)))
    keep_maps = checks.whole_number_or_none(keep_maps, "keep_maps", 0)
    batch_size = checks.whole_number_or_none(batch_size, "batch_size") or _BATCH_SIZE
    orders = Orders(interview, method, int(max_tokens), split, keep_maps, batch_size)
    schedule = Schedule(prune, shard_size, ray, workers)
    source = open_source(images, image_root=image_root, texts=texts, columns=Columns(image_column))
    storage = Storage(out)
    schedule.carry_out(_AuditJob(explainer, orders, bool(texts.answer)), interview, source, storage)
    return Audit(storage, source.root)


@dataclass(frozen=True)
class _AuditJob(Job):
    explainer: ChatExplainer
    orders: Orders
    given: bool
    format = manifest.AUDIT_FORMAT

    def require_resumable(self, storage: Storage, stored: manifest.Manifest) -> None:
        today = _definition(stored["settings"]["method"])
        manifest.require_same_audit(storage, stored, self._described, today)

    def prepare(self, stored: manifest.Manifest | None) -> Prepared:
        model = self.explainer.adapter
        for question in self.orders.interview.questions:  # one that it refuses would fill no row
            model.read([Question(None, question)])
        asked = self._described | {"model": describe_model(model)}
        return Prepared(model, asked, partial(Auditor, orders=self.orders), _SHARD_SIZE)

    @property
    def _described(self) -> manifest.Manifest:
        orders = self.orders
        return {
            "format": self.format,
            "format_version": manifest.AUDIT_VERSION,
            "unghost": version("unghost"),
            "settings": {
                "method": orders.method,
                "given_answers": self.given,
                "max_tokens": None if self.given else orders.max_tokens,
                "split": orders.split,
                "doubtful_below": GROUNDED,
            },
            "definition": _definition(orders.method),
            "phrase_rules": _phrase_rules(),
            "questions": list(orders.interview.questions),
            "keep_maps": orders.keep_maps,
        }


def _questions(given: str | Iterable[str] | None, texts: TextColumns) -> Sequence[str]:
    """Those for every image."""
    if given is None:
        return [] if texts.question else [DEFAULT_QUESTION]
    if texts.question:
        raise UnghostError("Give questions for every image, or a column of them, and not both.")
    if isinstance(given, Set | dict):
        raise UnghostError(f"A {type(given).__name__} of questions is no list: give a list.")
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise UnghostError("questions is empty: give some, or leave it out.")
    if texts.answer and len(listed) > 1:
        raise UnghostError(
            f"The texts under {texts.answer!r} cannot answer {len(listed)} questions: give one, or "
            "name a column of them (--question-column)."
        )
    return listed


def _definition(method: str) -> str | None:
    return f"{method}-v{METHODS[method].revision}" if method in METHODS else None


@cache
def _phrase_rules() -> str:
    texts = (files("unghost").joinpath(name).read_text("utf-8") for name in PHRASE_RULES)
    return shards.checksum("".join(texts).encode())
