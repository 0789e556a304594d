"""How two runs were asked differently, from their manifests."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from unghost.models.identity import Identity
from unghost.runs.manifest import Manifest


class Difference(NamedTuple):
    name: str
    a: Any
    b: Any


def differences(a: Manifest, b: Manifest, prompts: Sequence[str]) -> list[Difference]:
    """What can change a row of these prompts. Where the images were, and what was kept, cannot."""
    found = list(_model(a["model"], b["model"]))
    first, second = _settings(a), _settings(b)
    for name in first | second:
        # One difference stands for all of OSP's settings, and 0.1.0 recorded no definition.
        is_moot = name not in first.keys() & second.keys() and name.startswith(("osp ", "defin"))
        if not is_moot and not _same(first.get(name), second.get(name)):
            found.append(Difference(name, first.get(name), second.get(name)))
    for prompt in prompts:
        queries = [m["settings"].get("queries", {}).get(prompt) for m in (a, b)]
        kinds = [f"{q['kind']} {q['checksum'][:12]}" if q else "text" for q in queries]
        if kinds[0] != kinds[1]:
            found.append(Difference(f"query {prompt}", *kinds))
    if "texts" in a and "texts" in b:
        for prompt in prompts:
            if (texts := [m["texts"].get(prompt, prompt) for m in (a, b)])[0] != texts[1]:
                found.append(Difference(f"text of {prompt}", *texts))
    return found


def in_words(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "none", True: "on", False: "off"}[value]
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _model(a: dict[str, Any], b: dict[str, Any]) -> Iterator[Difference]:
    for name, key in {"model": "name", "revision": "revision", "dtype": "dtype"}.items():
        if a[key] != b[key]:
            yield Difference(name, a[key], b[key])
    first, second = (Identity.read(m["fingerprint"], m.get("behaviour")) for m in (a, b))
    if first.fingerprint != second.fingerprint:
        yield Difference("weights", first.fingerprint[:12], second.fingerprint[:12])
    elif difference := first.difference(second):
        yield Difference("behaviour", "as it was", difference)


def _settings(manifest: Manifest) -> dict[str, Any]:
    osp = manifest["settings"]["osp"]
    found: dict[str, Any] = manifest["settings"] | {"osp": bool(osp), "queries": None}
    found |= {f"osp {name}": value for name, value in (osp or {}).items() if name != "backend"}
    found |= {name: manifest[name] for name in ("distractors", "within", "vocabulary")}
    return found | {name: manifest[name] for name in ("definition", "unghost") if name in manifest}


def _same(a: object, b: object) -> bool:
    # The automatic max_cosine takes its last digits from the hardware.
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, abs_tol=1e-5)
    return a == b
