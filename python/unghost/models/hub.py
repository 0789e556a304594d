"""Finds a model's files in a folder or on the Hugging Face Hub, and says why when it cannot."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError

from unghost._utils.errors import UnghostError
from unghost.data.text import parse_json, read_text

TRANSFORMERS_WEIGHTS = "model.safetensors", "pytorch_model.bin"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"
OPEN_CLIP_PREFIXES = "open_clip:", "hf-hub:", "local-dir:"
# Any model has one of these at its root, and it says which library's the model is.
LAYOUT_FILES = (
    *("config.json", "open_clip_config.json", "model_index.json"),
    *("modules.json", "adapter_config.json"),
)


class _UnreachableError(UnghostError):
    pass


def find(name: str, file: str) -> Path | None:
    """The local path of one of a model's files, or `None` if the model has no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    if Path(name).is_file():
        raise UnghostError(
            f"{name} is a single file: give a folder that also has the model's configuration and "
            "tokenizer, as save_pretrained writes it."
        )
    with explained(name):
        try:
            return Path(hf_hub_download(name, file))
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 may lack the hub's error code, and the client then blames the network.
            if 404 in _statuses(error):
                return None
            raise
        except errors.EntryNotFoundError:
            return None


def find_optional(name: str, file: str) -> Path | None:
    """Offline, a file that never existed looks unreachable, so one that is not cached is none."""
    try:
        return find(name, file)
    except _UnreachableError:
        return None


def download_weights(
    name: str, kinds: tuple[str, str], allow_pickle: bool, part: str = "", also: Sequence[str] = ()
) -> str:
    """The folder that has the main branch's weights, their configuration, and any of `also`.

    Given a hub name without safetensors, transformers would take those of anyone's pull request,
    or have a service convert the model. Given a folder, it asks nothing of anyone.
    """
    if Path(name).is_dir():
        return name
    (safe, pickled), inside = kinds, f"{part}/" if part else ""
    half = [safe.replace(".", ".fp16.")] if part else []
    pickles = [inside + pickled, f"{inside}{pickled}.index.json"]
    files = [inside + file for file in (safe, f"{safe}.index.json", *half)]
    config = find(name, f"{inside}config.json")
    try:
        weights = _first(name, files + pickles if allow_pickle else files)
    except _UnreachableError:
        if allow_pickle or not any(is_cached(name, file) for file in pickles):
            raise
        weights = None
    if weights is None and not allow_pickle:
        raise pickle_refused(name)
    if weights is None or config is None:
        lacking = f"{inside}config.json" if weights else f"{files[0]} or {pickles[0]}"
        raise UnghostError(f"{name} has no {lacking}: choose a model that has.")
    shards = _json_object(weights).get("weight_map", {}) if weights.suffix == ".json" else {}
    found = [weights, *(find(name, inside + shard) for shard in sorted(set(shards.values())))]
    if any(path is None or path.parent != config.parent for path in found):
        raise UnghostError(f"{name} lacks a shard, or changed during the download: try again.")
    for file in also:
        find_optional(name, file)
    return str(config.parent.parent if part else config.parent)


def _first(name: str, files: Sequence[str]) -> Path | None:
    failure = None
    for file in files:
        try:
            if (path := find(name, file)) is not None:
                return path
        except _UnreachableError as error:  # offline, so is a file that never existed
            failure = failure or error
    if failure:
        raise failure
    return None


def is_cached(name: str, file: str) -> bool:
    with explained(name):
        return not Path(name).exists() and isinstance(try_to_load_from_cache(name, file), str)


def revision(name: str) -> str | None:
    """The commit that a hub name was last downloaded at. A folder has none."""
    if Path(name).is_dir():
        return None
    for file in LAYOUT_FILES:
        try:
            if isinstance(path := try_to_load_from_cache(name.removeprefix("hf-hub:"), file), str):
                return Path(path).parent.name
        except errors.HFValidationError:
            break
    return None


def read_json(name: str, *files: str) -> dict[str, Any]:
    """The first of `files` that the model has."""
    if (path := _first(name, files)) is not None:
        return _json_object(path)
    advice = "save the model and its processor there" if Path(name).is_dir() else "check the name"
    raise UnghostError(f"{name} has no {files[0]}: {advice}.")


def _json_object(path: Path) -> dict[str, Any]:
    content = parse_json(read_text(path), str(path))
    if not isinstance(content, dict):
        raise UnghostError(f"{path} must hold a JSON object: save the model again.")
    return content


def pickle_refused(name: str) -> UnghostError:
    return UnghostError(
        f"{name} has no safetensors weights. If it has pickled ones and you trust them, "
        "pass allow_pickle=True (--allow-pickle)."
    )


@contextmanager
def explained(name: str, part: str = "") -> Iterator[None]:
    """Turn a library's failure to load `name` into one line."""
    try:
        yield
    except UnghostError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise _diagnose(name, part, error) from error


def _diagnose(name: str, part: str, error: BaseException) -> UnghostError:
    causes = list(_causes(error))

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    if caused_by(errors.GatedRepoError):
        return UnghostError(
            f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`."
        )
    if caused_by(errors.HFValidationError):
        return UnghostError(f"{name} is neither a folder nor a hub name: check the spelling.")
    if caused_by(errors.RepositoryNotFoundError):
        return UnghostError(
            f"There is no folder or public model named {name}: check the spelling, or run "
            "`hf auth login` if it is private."
        )
    if _statuses(error) & {401, 403}:
        return UnghostError(
            f"The hub refused access to {name}: check the spelling, your token and your proxy."
        )
    if caused_by(errors.LocalEntryNotFoundError) or caused_by(errors.OfflineModeIsEnabled):
        return _UnreachableError(
            f"{name} is not cached and the hub cannot be reached: check the network and "
            "HF_HUB_OFFLINE, or give a local folder."
        )
    if isinstance(error, OSError) and "safetensors" in str(error) and "file named" in str(error):
        return pickle_refused(name)
    first_line = str(error).strip().partition("\n")[0]
    return UnghostError(f"Could not load {part}{name}: {first_line}")


def _statuses(error: BaseException) -> set[int | None]:
    return {getattr(getattr(c, "response", None), "status_code", None) for c in _causes(error)}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
