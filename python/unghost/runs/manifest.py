"""The record of what a run was asked, which decides whether a command may resume it."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, json_bytes
from unghost.models.identity import Identity

FILE = "_manifest.json"
FORMAT, FORMAT_VERSION = "unghost-run", 2
AUDIT_FORMAT = "unghost-audit"
AUDIT_VERSION = 1
_FIRST_PRESENCE = "standard-score-v1"  # that of the runs that name none
Manifest = dict[str, Any]
_KEYS = ("model", "settings", "keep_maps", "root", "listed", "unlisted")
_OWN_KEYS = {
    FORMAT: ("prompts", "distractors", "vocabulary"),
    AUDIT_FORMAT: ("definition", "phrase_rules", "questions", "shards", "first_free"),
}
# What stands for the manifest of a folder that has none yet.
BLANK: Manifest = {
    "format": FORMAT,
    "format_version": FORMAT_VERSION,
    "segment": False,
    "root": "",
    "shards": [],
    "first_free": 0,
}


def read(storage: Storage) -> Manifest:
    """That of a run or of an audit."""
    if not storage.exists(FILE):
        raise UnghostError(
            f"{storage} has no {FILE}: give the folder that `unghost run` or `unghost audit` wrote."
        )
    versions = {FORMAT: FORMAT_VERSION, AUDIT_FORMAT: AUDIT_VERSION}
    content = storage.read_any_record(FILE, versions, "a run's manifest")
    if missing := [key for key in (*_KEYS, *_OWN_KEYS[content["format"]]) if key not in content]:
        raise UnghostError(f"{storage}/{FILE} lacks {missing[0]!r}: restore it from a copy.")
    if is_audit(content):
        return content
    daam = content["settings"]["method"] == "daam"
    content["settings"].setdefault("presence", None if daam else _FIRST_PRESENCE)
    content.setdefault("segment", False)
    content.setdefault("within", None)
    content.setdefault("shards", [])
    content.setdefault("first_free", 0)
    return content


def is_audit(manifest: Manifest) -> bool:
    return bool(manifest["format"] == AUDIT_FORMAT)


def kind(manifest: Manifest) -> str:
    return "an audit" if is_audit(manifest) else "a run"


def write(storage: Storage, manifest: Manifest) -> None:
    storage.write(FILE, json_bytes(manifest))


def require_resumable(
    storage: Storage, stored: Manifest, presence: str, methods: Mapping[str, str]
) -> None:
    """Rows of two definitions must never share a table. `methods` has each method's."""
    settings = stored["settings"]
    method = settings["method"]
    recorded = stored.get("definition", f"{method}-v1")  # 0.1.0 recorded none
    causes = [_changed("the method", recorded, methods.get(method))]
    if settings["presence"] is not None:  # DAAM has none
        version = _changed("the format's version", stored["format_version"], FORMAT_VERSION)
        causes = [_changed("presence", settings["presence"], presence), version, *causes]
    _require_same_version(storage, stored, causes)


def require_same_audit(
    storage: Storage, stored: Manifest, wanted: Manifest, definition: str | None
) -> None:
    """All but the model. `definition` is today's, of the method that the stored audit used."""
    causes = [_changed("the method", stored["definition"], definition)]
    if stored["phrase_rules"] != wanted["phrase_rules"]:
        causes.append("the rules that find phrases differ")
    _require_same_version(storage, stored, causes)
    before, now = (
        {"questions": each["questions"], **each["settings"], "keep_maps": each["keep_maps"]}
        for each in (stored, wanted)
    )
    if changes := [change for key in now if (change := _changed(key, before.get(key), now[key]))]:
        raise _other_settings(storage, stored, changes)


def _require_same_version(storage: Storage, stored: Manifest, causes: list[str]) -> None:
    if cause := next(filter(None, causes), None):
        raise UnghostError(
            f"{storage} holds {kind(stored)} by another version of unghost ({cause}), which can be "
            "read but not resumed: choose another --out, or finish it with that version."
        )


def require_same_prompts(
    storage: Storage, stored: Manifest, prompts: list[str], within: str | None
) -> None:
    """These need no model, and decide what the finished rows are compared with."""
    if change := _changed("within", stored["within"], within):
        raise _other_settings(storage, stored, [change])
    if odd := sorted(set(stored["prompts"]) ^ set(prompts)):
        state = "missing" if odd[0] in stored["prompts"] else "new"
        raise _other_settings(storage, stored, [f"the prompt {odd[0]!r} is {state}"])
    if stored["prompts"] != prompts:
        raise _other_settings(storage, stored, ["the prompts are in another order"])


def require_same(storage: Storage, stored: Manifest, wanted: Manifest) -> None:
    if differences := list(_differences(stored, json.loads(json.dumps(wanted)))):
        raise _other_settings(storage, stored, differences)


def _other_settings(storage: Storage, stored: Manifest, differences: list[str]) -> UnghostError:
    return UnghostError(
        f"{storage} holds {kind(stored)} with other settings ({'; '.join(differences[:4])}): "
        f"repeat its settings, which are in {FILE}, or choose another --out."
    )


def model_from_now_on(stored: Manifest, wanted: Manifest) -> dict[str, Any]:
    identity = _identity(stored).adopt(_identity(wanted), "this run")
    return {**stored["model"], "behaviour": identity.record()}


def _identity(manifest: Manifest) -> Identity:
    return Identity.read(manifest["model"]["fingerprint"], manifest["model"].get("behaviour"))


def _differences(stored: Manifest, wanted: Manifest) -> Iterator[str]:
    old, new = stored["model"], wanted["model"]
    first, second = _identity(stored), _identity(wanted)
    if difference := first.difference(second):  # and not the name: a folder may move
        keys = ("name", "dtype", "revision") if first.fingerprint != second.fingerprint else ()
        named = next(filter(None, (_changed(key, old[key], new[key]) for key in keys)), None)
        yield f"the model's {named}" if named else f"the model has {difference}"
    if is_audit(stored):  # the rest needed no model, and has been compared
        return
    before, now = _flat(stored["settings"]), _flat(wanted["settings"])
    yield from _other_queries(before.pop("queries", {}), now.pop("queries", {}))
    for key in {**before, **now}:
        if change := _changed(key, before.get(key), now.get(key)):
            yield change
    for key in ("keep_maps", "segment"):
        if change := _changed(key, stored[key], wanted[key]):
            yield change
    if odd := _read_otherwise(stored, wanted):
        yield f"the model may have been given {odd[0]!r:.60} as another text"
    if stored["distractors"] != wanted["distractors"]:
        yield "the distractors differ"
    uses_vocabulary = now["presence"] or now.get("dictionary") == "default"
    if uses_vocabulary and stored["vocabulary"] != wanted["vocabulary"]:
        yield f"unghost {stored.get('unghost')} had another vocabulary"


def _other_queries(stored: Manifest, wanted: Manifest) -> Iterator[str]:
    for name in {**stored, **wanted}:
        old, new = (each.get(name, {"kind": "text"}) for each in (stored, wanted))
        if change := _changed(f"{name!r:.60}", old["kind"], new["kind"]):
            yield f"the kind of {change}"
        elif old["checksum"] != new["checksum"]:
            yield f"{name!r:.60} is another {new['kind']}"


def may_have_been_cut(prompt: str) -> bool:
    """By 0.1.0, which took every prompt for a class's name."""
    return bool(re.search(r",| .*_|_.* |^/|^\d+\.", prompt))


def _read_otherwise(stored: Manifest, wanted: Manifest) -> list[str]:
    """A class's name is shortened, and the same words are not if they are typed."""
    if "texts" not in stored:  # from before typed text was left whole
        return list(filter(may_have_been_cut, stored["prompts"]))
    return [p for p in stored["prompts"] if stored["texts"].get(p) != wanted["texts"].get(p)]


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    osp = settings["osp"]
    return settings | {"osp": bool(osp)} | {k: v for k, v in (osp or {}).items() if k != "backend"}


def _changed(name: str, old: object, new: object) -> str:
    # The automatic max_cosine comes from the model, and its last digits from the hardware.
    rounded = name == "max_cosine" and isinstance(old, float) and isinstance(new, float)
    same = math.isclose(old, new, abs_tol=1e-5) if rounded else old == new  # type: ignore[arg-type]
    return "" if same else f"{name} was {old!r}, and is now {new!r}"
