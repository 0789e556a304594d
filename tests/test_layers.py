"""Imports point down the package's layers only."""

import ast
from pathlib import Path

import unghost

LAYERS = [
    "ops",
    "data",
    "models",
    "dictionary",
    "attribution",
    "concepts",
    "evaluation",
    "runs",
    "report",
    "app",
    "cli",
]
MODEL_LIBRARIES = {"transformers", "open_clip", "timm", "diffusers", "segment_anything"}
ROOT = Path(__file__).parents[1] / "python" / unghost.__name__


def imports():
    for path in ROOT.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(ROOT), (prefix + alias.name).split(".")


def test_imports_point_down():
    between = [(p, m[1]) for p, m in imports() if m[0] == "unghost" and set(m[1:2]) & set(LAYERS)]
    assert between
    assert [(p, m) for p, m in between if LAYERS.index(m) > LAYERS.index(p.parts[0])] == []


def test_only_models_imports_model_libraries():
    assert {path.parts[0] for path, module in imports() if module[0] in MODEL_LIBRARIES} == {
        "models"
    }
