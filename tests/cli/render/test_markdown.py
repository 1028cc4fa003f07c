from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from meshpass.cli.render.markdown import markdown
from meshpass.cli.render.report import Report
from meshpass.diffing.selection import Selection
from meshpass.diffing.settings import Setting
from support.sketch import diff_of, inserted, op, program

BEFORE = program([op("relu", "a", "x")])
OURS = {"h3", "p", "code", "table", "thead", "tbody", "tr", "th", "td", "ul", "li", "strong", ""}


def tokens(text):
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text):
        yield from token.children or [token]


@pytest.mark.parametrize(
    "name",
    ["<script>", "```\n# title", "`", "a|b", "[x](http://x)", "@someone", "**b**", "www.x.org", "\x1b[2J", "1. x"],
)
def test_names_stay_text(name):
    after = program([inserted(op(name, name, name), name, name)])
    head = {"failures": (name,), "selection": Selection(types=(name,)), "settings": (Setting(name, name, name),)}
    report = Report(name, name, diff_of(BEFORE, after), pipeline=(name,), notes=(name,), **head)
    found = [*tokens(markdown(report)), *tokens(markdown(replace(report, settings=())))]
    assert {token.tag for token in found} <= OURS
    titles = "The costs in detail, and the ops by pass", "1 note", "The changes, with repeats folded"
    assert [token.content.strip() for token in found if token.type.startswith("html")] == [
        tag for title in titles * 2 for tag in (f"<details><summary>{title}</summary>", "</details>")
    ]
    assert not any(name in token.content for token in found if token.type == "text")
    assert sum(token.type == "fence" for token in found) == 2


def test_a_long_diff_is_cut_to_fit_a_comment():
    after = program([op("scale", f"t{i}", "权" * 50, factor=i) for i in range(3000)])
    text = markdown(Report("a", "b", diff_of(BEFORE, after)))
    assert 50_000 < len(text.encode()) < 65_536
    assert "more lines do not fit" in text
    assert text.endswith("</details>\n")
