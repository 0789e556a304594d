"""From a folder of results to a report on disk."""

import os
from pathlib import Path

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage, is_url, make_folder, write_atomically
from unghost._utils.text import JSON_FILE
from unghost.report.evaluation_source import EvaluationSource
from unghost.report.page import report_html
from unghost.report.run_source import RunSource
from unghost.report.source import Source
from unghost.runs.folder import is_run

_SIGNATURE = b'<!doctype html>\n<html lang="en" data-generator="unghost report">'


def write_report(
    folder: Location, *, out: Location | None = None, top: int = 6, images: Location | None = None
) -> Path:
    """Write the report of a run or an evaluation, and return its path."""
    top = checks.whole_number(top, "--top")
    if images is not None and not is_url(images) and not Path(images).expanduser().is_dir():
        raise UnghostError(f"{os.fspath(images)} is not a folder: check --images.")
    place = Storage(folder)
    source = open_source(place, images)
    path = _destination(place, source, out)
    write_atomically(path, report_html(source, top).encode())
    return path


def open_source(place: Storage, images: Location | None = None) -> Source:
    if is_run(place):
        return RunSource(place, images)
    if place.exists(JSON_FILE):
        return EvaluationSource(place, images)
    raise UnghostError(
        f"{place} holds no run and no evaluation: give the --out folder of `unghost run` or "
        "`unghost evaluate`."
    )


def _destination(place: Storage, source: Source, out: Location | None) -> Path:
    if out is not None and is_url(out):
        raise UnghostError("--out is a URL: give a file on this machine.")
    if out is not None:
        path = Path(out).expanduser()
    else:
        path = place.folder / source.report_name if place.folder else Path("unghost-report.html")
    if os.path.lexists(path) and not _is_report(path):
        raise UnghostError(f"{path} exists and is not a report: choose another file with --out.")
    make_folder(path.parent)
    return path


def _is_report(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as stream:
        return stream.read(len(_SIGNATURE)) == _SIGNATURE
