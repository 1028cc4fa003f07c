"""The shape of the source: imports point one way, and each kind of knowledge has one home."""

import ast
import functools
import re
import subprocess
import sys
from collections import Counter

from meshpass.ops.table import ROWS
from meshpass.registry import SHARED_BY_PASSES
from support.commands import ROOT

# A layer may import itself and those before it.
LAYERS = """
version errors text ir proto diffing ops analysis simulate syntax passes registry partition emit files outputs
pass_manager budget driver costs planner check runtime verify api cli
""".split()  # noqa: SIM905
FOLDERS = {"rewriter": (), "cli": ("cli",), "proto": ("proto",)}
KNOW_OP_TYPES = ("ops",), ("simulate", "kernels"), ("ir", "build"), ("proto", "pir")
# Op types that are also the names of attributes, keys and calls.
PLAIN_WORDS = {"fold", "load", "log", "print", "save", "seed", "shape", "size"}


@functools.cache
def modules():
    """{a module's parts, without `meshpass`: its syntax tree}"""
    return {
        (*prefix, *path.relative_to(ROOT / folder).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
        for folder, prefix in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }


def nodes(*kinds):
    return [(module, node) for module, tree in modules().items() for node in ast.walk(tree) if isinstance(node, kinds)]


def imports():
    """(importing module, imported name, whether it is relative), each name as a tuple of parts."""
    for module, node in nodes(ast.Import, ast.ImportFrom):
        level = getattr(node, "level", 0)
        package = ["meshpass", *module[:-level]] if level else []
        package += node.module.split(".") if getattr(node, "module", None) else []
        yield from ((module, (*package, *alias.name.split(".")), bool(level)) for alias in node.names)


def own_imports():
    return [(module, name[1:]) for module, name, _ in imports() if name[0] == "meshpass" and module != ("__init__",)]


def layers_importing(package):
    return {module[0] for module, name, _ in imports() if name[0] == package}


def folder_of(parts):
    return parts[0] if parts[0] in FOLDERS else "rewriter"


def height(parts):
    return LAYERS.index(parts[0])


def test_no_layer_imports_a_later_one():
    upwards = [(module, name) for module, name in own_imports() if height(name) > height(module)]
    assert upwards == [(("simulate", "foreign"), ("runtime", "single_op", "run_op"))]


def test_imports_are_relative_within_a_folder_and_absolute_between_them():
    own = [(module, name[1:], relative) for module, name, relative in imports() if name[0] == "meshpass"]
    assert [(a, b) for a, b, relative in own if relative != (folder_of(a) == folder_of(b))] == []


def test_the_project_lists_every_package():
    listed = re.search(r"(?ms)^packages = (\[.*?\])", (ROOT / "pyproject.toml").read_text(encoding="utf-8"))[1]
    found = {".".join(("meshpass", *module[:-1])) for module in modules()}
    assert set(ast.literal_eval(listed)) == found | {"meshpass.examples"}


def test_no_pass_imports_another():
    among_passes = [(module[1], name[1]) for module, name in own_imports() if module[0] == name[0] == "passes"]
    assert among_passes
    assert [(own, other) for own, other in among_passes if other not in {own, *SHARED_BY_PASSES}] == []


def test_diffing_knows_the_ir_alone():
    assert {name[0] for module, name in own_imports() if module[0] == "diffing"} == {"diffing", "ir", "text"}


def test_protobuf_and_paddle_stay_in_their_folders():
    assert layers_importing("google") == {"proto"}
    assert layers_importing("paddle") <= {"runtime"}


def test_rewriting_loads_neither_paddle_nor_numpy(tmp_path):
    script = (
        "import sys; from meshpass.cli.main import cli; cli(standalone_mode=False); "
        "sys.exit(bool({'paddle', 'numpy'} & sys.modules.keys()))"
    )
    arguments = "apply example:mlp --mesh dp=2 -p data-parallel -p gradient-merge:steps=2 -o job --diff"
    subprocess.run([sys.executable, "-c", script, *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "job/rank1/main.pdmodel").is_file()


def literals(node):
    return [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def op_type_literals(tree):
    """Op types that are spelled out, and any text that an op's type is compared with or searched for."""
    found = [text for text in literals(tree) if text.removesuffix("_grad") in ROWS.keys() - PLAIN_WORDS]
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            operands = [node.func.value, *node.args]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "make_op":
            found += literals(node.args[0])
            continue
        else:
            continue
        if any(re.fullmatch(r"\w+\.type|op_type|[\w.]*forward_type\(.*\)", ast.unparse(each)) for each in operands):
            texts = (each for each in operands if isinstance(each, ast.Constant | ast.Tuple | ast.Set | ast.List))
            found += [text for each in texts for text in literals(each)]
    return found


def test_only_the_table_the_kernels_the_builders_and_the_json_reader_spell_op_types():
    others = {m: tree for m, tree in modules().items() if not any(m[: len(home)] == home for home in KNOW_OP_TYPES)}
    assert {module: found for module, tree in others.items() if (found := op_type_literals(tree))} == {}


def test_that_ban_sees_each_way_round_it():
    ways = ['x = {"matmul_v2_grad"}', 'op.type == "seed"', '"_interp" in op.type', 'op.type.startswith(("fill_", "x"))']
    assert all(op_type_literals(ast.parse(way)) for way in [*ways, 'make_op("shape", {}, {}, 0)'])


def test_only_the_resharder_builds_collectives():
    builders = {"all_reduce", "all_gather", "reduce_scatter", "reduce", "broadcast"}
    users = {m for m, node in nodes(ast.Attribute) if node.attr in builders and ast.unparse(node.value) == "build"}
    assert users == {("partition", "reshard"), ("runtime", "device", "probe")}


def test_no_two_classes_share_a_name():
    assert [name for name, count in Counter(node.name for _, node in nodes(ast.ClassDef)).items() if count > 1] == []


def test_no_loop_hides_an_if():
    loops = [
        (module, node.iter) for module, node in nodes(ast.For, ast.comprehension) if isinstance(node.iter, ast.IfExp)
    ]
    assert [(m, over.lineno) for m, over in loops if "()" in (ast.unparse(over.body), ast.unparse(over.orelse))] == []
