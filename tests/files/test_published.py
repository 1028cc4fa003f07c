"""Every command on every published file works, or refuses in one message."""

import pytest

from meshpass.proto import read_program
from meshpass.registry import BUILT_IN
from support.commands import SHARED, invoke, needs_shared

MESHES = {"annotate": "dp=2", "tensor-parallel": "mp=2", "data-parallel": "dp=2", "sharding": "dp=2"}
UNREADABLE = {"SOURCES.tsv": "not a Paddle program", "pir_ifelse.json": "if (control flow)"}


def options(path):
    """For the passes that need some: a tensor half way through, and the first feed with a batch of 2."""
    if path.name in UNREADABLE:
        return {}
    program = read_program(path.read_bytes())
    middle = next(op.writes[0] for op in program.ops[len(program.ops) // 2 :] if op.writes)
    found = {"cut": f"outputs={middle}", "gradient-merge": "steps=2"}
    for feed in [program.vars[op.writes[0]] for op in program.ops if op.type == "feed"][:1]:
        found["set-shape"] = f"feed={feed.name},shape={'+'.join(map(str, (2, *feed.shape[1:])))}"
    return found


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("public/*")), ids=lambda path: path.name)
def test_it_works_or_refuses_clearly(path, tmp_path):
    looks = [("show", path), ("stats", path), ("check", path), ("diff", path, "example:mlp")]
    given = options(path)
    rewrites = [
        (
            "apply",
            path,
            "-p",
            f"{name}:{given.get(name, '')}",
            "--mesh",
            MESHES.get(name, "dp=1"),
            "-o",
            tmp_path / name,
        )
        for name in BUILT_IN
    ]
    for command in looks + rewrites:
        result = invoke(*command)
        if path.name in UNREADABLE:
            assert result.exit_code == 2
            assert UNREADABLE[path.name] in result.stderr
        elif command in looks:
            assert result.exit_code in ((0, 1) if command[0] == "check" else (0,)), result.stderr
        elif result.exit_code == 0:
            read_program(next(command[-1].rglob("main.pdmodel")).read_bytes())
        else:
            assert (result.exit_code, result.stdout, result.stderr[:7]) == (2, "", "error: "), command
            assert "report it" not in result.stderr
            assert not command[-1].exists()
