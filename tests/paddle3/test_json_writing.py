"""Each row of the table, read backwards: a model that Paddle 3 saved is translated, and written as JSON again."""

import functools
import json

import pytest

from support import loaders, pir_export
from support.commands import run
from support.pir_cases import DRAWS, FORWARD_ONLY, LAYERS

CASES = {name: case for name, case in (LAYERS | FORWARD_ONLY | DRAWS).items() if name != "counter"}  # it keeps state


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    @functools.cache
    def pair(name):
        folder = tmp_path_factory.mktemp(name)
        run("apply", saved := pir_export.exported(CASES[name], folder / "saved.json"), "-o", folder / "again.json")
        return saved, folder / "again.json"

    return pair


@pytest.mark.parametrize("name", CASES)
def test_the_written_model_gives_the_same_outputs(rewritten, name):
    feed = pir_export.batches(1)[0]
    expected, found = (loaders.by_executor(path, feed) for path in rewritten(name))
    if name in DRAWS:
        assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    else:
        loaders.assert_same_outputs(found, expected)


def signatures(paths):
    """For each op, its numbers of operands and results, and the type of each attribute or of its items."""
    found = set()
    for path in paths:
        for op in json.loads(path.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"]:
            if op["#"].startswith("1."):
                found.add((op["#"], "arity", (len(op["I"]), len(op["O"]))))
                for each in op["A"]:
                    items = each["AT"]["D"] if each["AT"]["#"] == "0.a_array" else []
                    found |= {(op["#"], each["N"], typed["#"]) for typed in [each["AT"], *items]}
    return found


def test_ops_are_written_as_paddle_writes_them(rewritten):
    """Paddle loads an attribute of another type, and then fails only in some of its passes."""
    paddles, ours = map(signatures, zip(*map(rewritten, CASES)))
    shared = {op for op, _, _ in paddles} & {op for op, _, _ in ours}
    assert {each for each in ours - paddles if each[0] in shared} == set()
    names, own_names = ({(op, name) for op, name, _ in each if op in shared} for each in (paddles, ours))
    assert {name for _, name in names - own_names} <= {"struct_name", "stop_gradient"}
