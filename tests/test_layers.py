"""The package keeps the shape that docs/architecture.md gives it."""

import ast
from pathlib import Path

import unghost

# Bottom first. `__init__` is the package's own, which offers the public names.
LAYERS = ["_utils", "_native", "ops", "data", "models", "dictionary", "attribution", "chat"]
LAYERS += ["concepts", "evaluation", "runs", "report", "study", "app"]
LAYERS += ["__init__", "cli", "__main__"]
MODEL_LIBRARIES = {"transformers", "open_clip", "timm", "diffusers", "segment_anything"}
ROOT = Path(__file__).parents[1] / "python" / unghost.__name__
TREES = {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def layer(path):
    return path.parts[0].removesuffix(".py")


def nodes(kind):
    return [(p, n) for p, tree in TREES.items() for n in ast.walk(tree) if isinstance(n, kind)]


def imports():
    for path, node in nodes(ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), f"{path} has a relative import"
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            yield path, (prefix + alias.name).split(".")


def test_every_module_is_in_a_layer():
    assert {*map(layer, TREES), "_native"} == set(LAYERS)


def test_imports_point_down():
    ours = [(path, name[1:2]) for path, name in imports() if name[0] == "unghost"]
    between = [(p, name[0] if name and name[0] in LAYERS else "__init__") for p, name in ours]
    assert between
    assert [(p, to) for p, to in between if LAYERS.index(to) > LAYERS.index(layer(p))] == []


def test_only_models_imports_model_libraries():
    assert {layer(path) for path, name in imports() if name[0] in MODEL_LIBRARIES} == {"models"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_utils", "_native")


def test_an_underscore_keeps_a_name_in_its_module():
    assert [path for path in TREES if any(map(is_private, path.with_suffix("").parts))] == []
    ours = [(path, name) for path, name in imports() if name[0] == "unghost"]
    assert [(path, name) for path, name in ours if any(map(is_private, name))] == []


def test_no_module_reaches_into_another_ones_objects():
    """Our own private attributes only: some of the libraries' are needed."""
    defined = {}
    for path, node in nodes(ast.Attribute | ast.FunctionDef | ast.AnnAssign):
        if isinstance(node, ast.Attribute):
            name = node.attr if isinstance(node.ctx, ast.Store) else ""
        else:
            name = (
                node.name if isinstance(node, ast.FunctionDef) else getattr(node.target, "id", "")
            )
        defined.setdefault(name, set()).add(path)
    reached = [
        (path, node.attr)
        for path, node in nodes(ast.Attribute)
        if is_private(node.attr)
        and node.attr != "_version"  # a tensor's
        and getattr(node.value, "id", None) not in ("self", "cls")
        and path not in defined.get(node.attr, {path})
    ]
    assert reached == []


def test_nothing_above_models_asks_which_class_a_model_is():
    concrete = {"DualEncoder", "Diffusion", "Trace", "Latents", "EmbeddingPlan", "WordPlan"}
    concrete |= {"ClassTokenHead", "AttentionPoolHead", "TextPlan", "ClassPlan"}
    asked = [
        (path, name.id)
        for path, call in nodes(ast.Call)
        if getattr(call.func, "id", None) == "isinstance"
        for name in ast.walk(call.args[1])
        if getattr(name, "id", None) in concrete
    ]
    assert asked == []
