import io
import re
import sys

import pytest

from meshpass.cli.render.counts import count_table
from meshpass.cli.render.lines import Page
from meshpass.cli.render.listing import print_program, program_json
from meshpass.cli.render.terminal import print_diff, print_tables
from meshpass.ir import DType, Role
from support.sketch import annotated, changed, diff_of, inserted, op, program, runs, tensor

CHAIN = [op("relu", f"h{i + 1}", f"h{i}") for i in range(4)]
UPDATE = op("sgd", "w", "w", "h4", role=Role.OPTIMIZE)
BEFORE = program([op("matmul_v2", "h0", "x", "w"), *CHAIN, op("print", [], "h4"), UPDATE])
AFTER = program(
    [
        inserted(op("cast", "x.half", "x", out_dtype=4)),
        changed(op("matmul_v2", "h0", "x.half", "w", trans_y=True)),
        *CHAIN,
        inserted(runs(1), "merge", "every 2nd step"),
    ],
    [UPDATE],
    declare=[tensor("h0", DType.FLOAT16), annotated(tensor("h1"), 0, -1), annotated(tensor("h2"), 0, -1)],
)
DIFF = diff_of(BEFORE, AFTER)
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@pytest.fixture
def printed(monkeypatch):
    for name in ("COLUMNS", "NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")

    def run(report, *arguments, terminal=False, encoding="utf-8", **environment):
        stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        stream.isatty = lambda: terminal
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            for name, value in environment.items():
                patch.setenv(name, value)
            report(Page(), *arguments)
        return stream.buffer.getvalue().decode(encoding)

    return run


def test_diff(printed):
    assert printed(print_diff, DIFF, 1).splitlines() == [
        "@@ main: block 0, op 0, forward @@",
        "+ x.half = cast(X=x, out_dtype=float16)  # amp: needs half",
        "~ h0 = matmul_v2(X=x -> x.half, Y=w, trans_y=none -> True)  # amp: runs in half",
        "  h1 = relu(X=h0)",
        "@@ main: block 0, op 5, forward @@",
        "  h4 = relu(X=h3)",
        "- print(X=h4)",
        "+ conditional_block(X=go)  # merge: every 2nd step",
        ">     w = sgd(X=w, Y=h4)  # merge: every 2nd step",
        "@@ main: variables @@",
        "+ x2 x.half, go: temporary",
        "~ h0: float32 -> float16 [-1, 16]",
        "~ x2 h1, h2: annotated {dp, -}",
    ]


def test_equal_programs_print_nothing(printed):
    assert printed(print_diff, diff_of(BEFORE, BEFORE)) == ""


def test_a_change_deep_in_a_long_list_is_visible(printed):
    before, after = (program([op("pad", "a", sizes=[0] * 20 + [last])]) for last in (1, 2))
    assert "sizes=[...20 more, 1] -> [...20 more, 2]" in printed(print_diff, diff_of(before, after))


def test_colour_only_on_a_terminal_that_wants_it(printed):
    coloured = printed(print_diff, DIFF, terminal=True, COLUMNS="200")
    assert "\x1b[0;32m+ x.half = cast" in coloured
    assert "\x1b[0;1;31mx\x1b[0m -> \x1b[0;1;32mx.half" in coloured
    plain = printed(print_diff, DIFF, terminal=True, COLUMNS="200", NO_COLOR="1")
    assert COLOUR.sub("", coloured) == plain == printed(print_diff, DIFF)


@pytest.mark.parametrize("columns", [40, 57, 80])
def test_wrapping_fits_and_loses_nothing(printed, columns):
    long = inserted(op("sum", "n" * 130, [f"gradient_{i}" for i in range(6)], "权" * 50), reason="many words " * 12)
    diff = diff_of(BEFORE, program([*AFTER.ops], [long]))
    wrapped = COLOUR.sub("", printed(print_diff, diff, terminal=True, COLUMNS=str(columns)))
    assert max(len(line) + line.count("权") for line in wrapped.splitlines()) <= columns
    assert "".join(wrapped.split()) == "".join(printed(print_diff, diff).split())


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text(printed, encoding):
    name = "[/red]\x1b[2J\u202e\udcff权"
    odd = program([inserted(op(name, name, name, **{name: name}), name, name)])
    diff = diff_of(BEFORE, odd)
    for report in ((print_diff, diff), (print_tables, count_table(diff, [name])), (print_program, name, odd, True)):
        text = printed(*report, encoding=encoding)
        assert "[/red]\\x1b[2J\\u202e\\udcff" in text
        assert text.replace("\n", "").isprintable()


def test_summary(printed):
    lines = printed(print_tables, count_table(DIFF, ["merge", "idle", "amp"])).splitlines()
    assert [" ".join(line.split()) for line in lines[:1] + lines[2:]] == [
        "ops inserted removed changed moved most inserted",
        "main: 7 to 8 2 1 1 1",
        "merge 1 0 0 1 1 conditional_block",
        "idle 0 0 0 0",
        "amp 1 0 1 0 1 cast",
        "(no known pass) 0 1 0 0",
    ]


def test_a_table_in_a_pipe_is_plain_and_its_lines_are_whole(printed):
    text = printed(print_tables, count_table(DIFF, ["amp", "long " * 40 + "name"]), FORCE_COLOR="1")
    assert "long " * 40 + "name" in text
    assert all(line.isascii() and line.isprintable() and line == line.rstrip() for line in text.splitlines())


def test_listing(printed):
    small = program(
        [CHAIN[0], inserted(runs(1, "h1"))], [op("sgd", "h0", role=Role.OPTIMIZE)], declare=[AFTER.vars["h1"]]
    )
    assert printed(print_program, "main", small, True).splitlines() == [
        "main: 3 ops, 2 variables, 2 blocks",
        "  # forward",
        "  h1 = relu(X=h0)  # {dp, -}",
        "  # optimize",
        "  conditional_block(X=h1)  # amp",
        "      h0 = sgd()",
        "  # variables of block 0",
        "  h0: float32[-1, 16]",
        "  h1: float32[-1, 16] {dp, -}",
    ]
    assert "variables of" not in printed(print_program, "main", small, False)


def test_program_json():
    assert program_json(program([inserted(op("seed", "s"))])) == {
        "ops": [
            {"type": "seed", "block": 0, "role": "forward", "op": "s = seed()", "pass": "amp", "reason": "needs half"}
        ],
        "variables": [{"name": "s", "block": 0, "variable": "s: float32[-1, 16]"}],
    }
