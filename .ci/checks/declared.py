"""For .ci/install-checks: what pyproject.toml and git say, and whether the archives agree."""

import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any


def project(work: Path) -> dict[str, Any]:
    return tomllib.loads((work / "checkout/pyproject.toml").read_text())["project"]


def dependencies(work: Path) -> list[str]:
    return project(work)["dependencies"]


def oldest(work: Path) -> list[str]:
    """Every lower bound but torch's, which would be gigabytes more."""
    return [each.replace(">=", "==") for each in dependencies(work) if not each.startswith("torch")]


def oldest_llm(work: Path) -> list[str]:
    return [each.replace(">=", "==") for each in project(work)["optional-dependencies"]["llm"]]


def contents(work: Path) -> list[str]:
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=work / "checkout", text=True)
    tracked = {name for name in listing.split("\0") if name and not name.startswith(".github/")}
    with tarfile.open(*work.glob("dist/*.tar.gz")) as sdist:
        in_sdist = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    with zipfile.ZipFile(*work.glob("dist/*.whl")) as wheel:
        in_wheel = {name for name in wheel.namelist() if not name.endswith("/")}
    (module,) = (name for name in in_wheel if name.endswith(".so"))
    package = {name.removeprefix("python/") for name in tracked if name.startswith("python/")}
    for kind, found, expected in [
        ("sdist", in_sdist, tracked | {"PKG-INFO"}),
        ("wheel", {name for name in in_wheel if ".dist-info/" not in name}, package | {module}),
    ]:
        if found != expected:
            sys.exit(
                f"The {kind} lacks {sorted(expected - found)}, adds {sorted(found - expected)}"
            )
    return [f"{len(in_sdist)} files in the sdist, and {len(in_wheel)} in the wheel"]


if __name__ == "__main__":
    print(*globals()[sys.argv[1]](Path(sys.argv[2])), sep="\n")
