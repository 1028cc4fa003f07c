"""Imports point one way."""

import ast
import functools
import subprocess
import sys

from meshpass.registry import SHARED_BY_PASSES
from support.commands import ROOT

# A layer may import itself and those before it.
LAYERS = [
    *("version", "errors", "ir", "proto", "diffing", "ops", "analysis", "spellings", "passes", "registry"),
    *("lower", "files", "pipeline", "costs", "check", "runtime", "simulate", "verify", "api", "cli"),
]
FOLDERS = {"rewriter": (), "cli": ("cli",), "proto": ("proto",)}


@functools.cache
def imports():
    """(importing module, imported name), each as a tuple of parts. The first leaves out `meshpass`."""
    found = []
    for folder, prefix in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            module = (*prefix, *path.relative_to(ROOT / folder).with_suffix("").parts)
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    assert not getattr(node, "level", 0), f"{path} has a relative import"
                    package = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                    found += [(module, (*package, *alias.name.split("."))) for alias in node.names]
    return found


def own_imports():
    return [(module, name[1:]) for module, name in imports() if name[0] == "meshpass" and module != ("__init__",)]


def layers_importing(package):
    return {module[0] for module, name in imports() if name[0] == package}


def test_no_layer_imports_a_later_one():
    assert [pair for pair in own_imports() if LAYERS.index(pair[1][0]) > LAYERS.index(pair[0][0])] == []


def test_no_pass_imports_another():
    among_passes = [(module[1], name[1]) for module, name in own_imports() if module[0] == name[0] == "passes"]
    assert among_passes
    assert [(own, other) for own, other in among_passes if other not in {own, *SHARED_BY_PASSES}] == []


def test_diffing_knows_the_ir_alone():
    assert {name[0] for module, name in own_imports() if module[0] == "diffing"} == {"diffing", "ir"}


def test_protobuf_and_paddle_stay_in_their_folders():
    assert layers_importing("google") == {"proto"}
    assert layers_importing("paddle") <= {"runtime"}


def test_rewriting_never_loads_paddle(tmp_path):
    script = (
        "import sys; from meshpass.cli.main import cli; cli(standalone_mode=False); sys.exit('paddle' in sys.modules)"
    )
    arguments = "apply example:mlp --mesh dp=2 -p data-parallel -p gradient-merge:steps=2 -o job --diff"
    subprocess.run([sys.executable, "-c", script, *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "job/rank1/main.pdmodel").is_file()


def test_no_pass_tests_for_a_name_that_another_made():
    """Such a test needs the name's suffix as a literal, to match or cut off."""
    matching = {"startswith", "endswith", "removeprefix", "removesuffix", "partition", "rpartition", "split", "rsplit"}
    made, tested = set(), set()
    for path in (
        path for folder in ("analysis", "passes", "lower") for path in ROOT.glob(f"rewriter/{folder}/**/*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            method = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
            if method in ("temporary", "state", "fresh") and node.args:
                made |= literal_words(node.args[0])
            elif method in matching and node.args:
                tested |= literal_words(node.args[0])
            elif isinstance(node, ast.Compare) and isinstance(node.left, ast.Constant) and not is_key_test(node):
                tested |= literal_words(node.left)
    assert made >= {"lent", "bucket"}
    assert made & tested == set()


def is_key_test(comparison):
    return getattr(comparison.comparators[0], "attr", "") in ("attrs", "inputs", "outputs")


def literal_words(node):
    texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str))
    return {word for text in texts for word in text.split(".") if word}
