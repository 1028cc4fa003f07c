"""Finding one's way in the HTML report: the peak's op, the address, searches, the keyboard and a phone."""

import functools

import pytest

from meshpass.cli.comparable import measure_both
from meshpass.cli.render.html import html
from meshpass.cli.render.html.peaks import peaks
from meshpass.cli.render.report import Report
from meshpass.costs import costs_of
from meshpass.diffing import compare
from meshpass.diffing.selection import Selection
from meshpass.emit.lowered import Lowered
from meshpass.files.load import Stored
from meshpass.ir import Mesh
from meshpass.ir.job import Job
from meshpass.ir.manifest import Manifest, StateEntry
from support.commands import passes, rewrite, run
from support.sketch import changed, diff_of, inserted, op, program, tensor

PHONE = (390, 800)
VIEW = """({
  box: all("#search")[0].value,
  pressed: texts("#steps [aria-pressed=true], .toolbar [aria-pressed=true]:not([hidden])"),
  rank: texts("#rank h3")[0],
  rows: texts("#rows .row"),
})"""
AT_PEAK = """
const [node] = all("#peak-op");
const { top, bottom } = node.getBoundingClientRect();
seen.isInView = top >= all(".toolbar")[0].getBoundingClientRect().bottom && bottom <= innerHeight;
seen.isFocused = document.activeElement === node;
seen.says = texts("#peak-op > p")[0];
seen.code = texts("#peak-op code").filter(Boolean);
seen.at = texts("#peak-op .at")[0];
"""


@functools.cache
def page_of(*arguments):
    return run("diff", "example:gpt", rewrite("example:gpt", *arguments), "--format", "html").stdout


@pytest.fixture
def page():
    return page_of("--mesh", "dp=2,mp=2", *passes("tensor-parallel", "amp", "recompute", "sharding:stage=2"))


def chain(edit=lambda made: made):
    """300 ops of 150 types, the 251st of which makes a large tensor. The peak is at the op after it."""
    names = ["x", *[f"t{at}" for at in range(300)]]
    types = [f"kind_{chr(97 + at // 2 // 26)}{chr(97 + at // 2 % 26)}" for at in range(300)]
    ops = [edit(op(types[at], names[at + 1], names[at])) for at in range(300)]
    return program(ops, declare=[tensor("t250", shape=(1000, 16)), tensor("t251", shape=(1000, 16))])


def measured(*sides):
    return measure_both(sides, (None, None), lambda side, rank: costs_of(side, 1, rank))


def report_with_costs(before, after, selection=None):
    costs = measured(*(Lowered(Job(side, program([]))) for side in (before, after)))
    return Report("a", "b", (selection or Selection()).of(diff_of(before, after)), costs=costs)


def scaled(made):
    return changed(made.with_attrs({"scale": 2}))


@pytest.mark.parametrize("selection", [None, Selection(types=("relu",))])
def test_each_side_has_its_own_op_at_the_peak(selection):
    kept, large = op("relu", "a", "x"), [tensor(name, shape=(1000, 16)) for name in ("gone", "new")]
    before = program([op("exp", "gone", "x"), kept], declare=[large[0], tensor("a", shape=(0,))])
    after = program([kept, inserted(op("tanh", "new", "a"))], declare=[large[1], tensor("a", shape=(0,))])
    report = report_with_costs(before, after, selection)
    found = {name: report.diff.ops[peak.row].op.type for name, peak in peaks(report).items()}
    assert found == {"before": "exp", "after": "tanh"}


def test_the_peak_is_named_and_a_click_goes_to_its_op_though_it_is_folded_and_searched_away(browse, browser):
    line = "t251 = kind_ev(X=t250, scale=2)"
    seen = browse(html(report_with_costs(chain(), chain(scaled))), 'seen.rows = shown("#rows .right"); search("t17");')
    assert line not in seen["rows"]
    assert browser.value('texts(".tip")') == []
    browser.point(".marker.after text")
    assert browser.value('texts(".tip > *")')[:2] == ['The "after" curve peaks at kind_ev', line]
    browser.point(".marker.after text", click=True)
    seen = browser.run(AT_PEAK)
    assert (seen["code"][1], seen["at"], seen["isInView"], seen["isFocused"]) == (line, "~251", True, True)
    assert browser.value(VIEW)["box"] == ""
    browser.reload()
    assert browser.run(f"await new Promise(requestAnimationFrame); {AT_PEAK}")["isInView"]
    browser.run("await travel(-1);")
    assert browser.value(VIEW)["box"] == "t17"


@pytest.mark.parametrize(
    ("edit", "selection", "says"),
    [
        (lambda made: made, None, "The op is unchanged."),
        (scaled, Selection(types=("kind_aa",)), "the command's filters leave it out"),
    ],
    ids=["unchanged", "filtered"],
)
def test_a_peak_at_an_op_that_the_list_leaves_out(browse, browser, edit, selection, says):
    browse(html(report_with_costs(chain(), chain(edit), selection)))
    browser.point(".marker.before text", click=True)
    seen = browser.run(AT_PEAK)
    assert says in seen["says"]
    assert seen["code"][0].startswith("t251 = kind_ev(X=t250")
    assert (seen["at"], seen["isInView"]) == ("251", True)


def test_a_peak_on_another_rank_at_an_op_that_the_listed_rank_runs_too(browse, browser, page):
    browse(page)
    browser.point(".marker.after text")
    title, line, _ = browser.value('texts(".tip > *")')
    browser.point(".marker.after text", click=True)
    seen = browser.run(AT_PEAK)
    assert title.endswith(", on rank 2")
    assert "on rank 2. This list is of rank 0, which runs the same op" in seen["says"]
    assert (seen["code"][-1], seen["isInView"]) == (line, True)


def test_a_peak_on_another_rank_at_an_op_of_its_own(browse, browser):
    serial, job = Stored("example:gpt"), Stored(str(rewrite("example:gpt", "--mesh", "pp=2", "-p", "pipeline")))
    costs = measured(serial, job)
    fullest = costs.after.fullest
    other = 1 - fullest.rank
    diff = compare(serial.programs(0), job.programs(other))
    browse(html(Report("a", "b", diff, other, costs=costs)))
    browser.point(".marker.after text", click=True)
    seen = browser.run(AT_PEAK)
    assert f"on rank {fullest.rank}. This list is of rank {other}, which does not run this op" in seen["says"]
    assert f"--rank {fullest.rank}" in seen["says"]
    assert (seen["code"], seen["isInView"]) == ([fullest.peak_op.text], True)


def test_the_address_holds_the_view(browse, browser, page):
    start = browse(page, f"seen.view = {VIEW};")["view"]
    picked = browser.run(f'click(".rank", "rank 3"); click(".pass", "amp"); seen.view = {VIEW};')["view"]
    browser.press("/", *"cast")
    searched = browser.value(VIEW)
    assert (searched["box"], searched["rank"]) == ("cast", "Rank 3 dp 1, mp 1")
    assert start["rows"] != picked["rows"] != searched["rows"] != []

    browser.reload()
    assert browser.value(VIEW) == searched
    assert browser.run(f"await travel(-1); seen.view = {VIEW};")["view"] == picked  # one step for the four letters
    assert browser.run(f"await travel(-2); seen.view = {VIEW};")["view"] == start
    browser.run('await travel(3); click("#kinds button", "inserted"); click("#fold"); click(".reason", "float16");')
    browser.run('click("#tabs button", "startup");')
    last, address = browser.value(f"[{VIEW}, location.href]")

    browser.open(address)
    assert browser.value(VIEW) == last
    assert abs(browser.value('all("#ops")[0].getBoundingClientRect().top')) < 2
    browser.open(f"{address.partition('#')[0]}#tab=__proto__&pass=<b>&rank=-1&peak=%&kinds=x")
    assert browser.value(VIEW) == start


def test_a_name_in_a_list_that_is_cut_short(browse):
    names = [f"part_{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    made = inserted(op("concat", "joined", names, sections=list(range(100, 126))))
    seen = browse(
        html(Report("a", "b", diff_of(program([]), program([made])))),
        """
        seen.closed = [texts(".elision"), texts(".lists")];
        click(".elision");
        seen.opened = texts(".lists > *");
        click(".elision");
        seen.closedAgain = [texts(".elision"), texts(".lists")];
        search("PART_Q concat(x");
        seen.found = [texts(".lists > *"), texts("#rows .hit"), all(".elision")[0].ariaExpanded];
        search("117");
        seen.number = texts("#rows .hit");
        """,
    )
    whole = [f"X: {', '.join(names)}", f"sections: {', '.join(map(str, range(100, 126)))}"]
    assert seen["closed"] == seen["closedAgain"] == [["...23 more"] * 2, []]
    assert seen["opened"] == whole
    assert seen["found"] == [whole, ["concat", "(X", "part_q"], "true"]
    assert seen["number"] == ["117"]


GRID = """
const box = (node) => node.getBoundingClientRect();
const [x, y] = [box(all(".square")[RANK]).x + 2, box(all(".square")[RANK]).y + 2];
const beside = (node) => box(node).top <= y && y < box(node).bottom;
const above = (node) => box(node).left <= x && x < box(node).right;
seen.row = all(".axis").filter(beside).map((node) => node.textContent);
seen.column = all(".tick").filter(above).map((node) => node.textContent);
seen.across = texts(".axis").slice(0, seen.column.length);
"""


@pytest.mark.parametrize(
    ("axes", "ranks", "said", "labels"),
    [
        ({"dp": 8, "mp": 8}, range(40, 48), "ranks 40-47 (dp 5)", (["dp 5"], ["mp"], ["7"])),
        ({"pp": 2, "dp": 67}, [70, 133], "ranks 70, 133 (pp 1; dp 3, 66)", (["pp 1, dp 64-66"], ["dp"], ["+2"])),
        (
            {"dp": 128, "mp": 8},
            range(3, 1024, 8),
            "ranks 3, 11, \u2026, 1019 (mp 3)",
            (["dp 124-127"], ["dp", "mp"], ["+3", "3"]),
        ),
        (
            {"dp": 8, "pp": 2, "mp": 2},
            [rank for rank in range(32) if rank % 4 > 1],
            "ranks 2-3, 6-7, \u2026, 30-31 (pp 1)",
            (["dp 7"], ["pp", "mp"], ["1", "1"]),
        ),
    ],
    ids=["64", "134", "1024", "32"],
)
def test_a_search_gives_a_tensors_ranks_in_a_labelled_grid(browse, axes, ranks, said, labels):
    mesh = Mesh(tuple(axes), tuple(axes.values()))
    owners = {"fc.w_moment": [0], "fc.w": list(ranks), "other": list(range(mesh.ranks))}
    state = {name: StateEntry(name, [-1], own) for name, own in owners.items()}
    same = program([op("relu", "a", "x")])
    seen = browse(
        html(Report("a", "b", diff_of(same, same), manifest=Manifest(exists=True, mesh=mesh, state=state))),
        """
        const marked = () => all(".square").flatMap((node, rank) => (node.matches(".owner") ? rank : []));
        search("FC.", "#tensor");
        seen.both = marked();
        click(".found", "ranks");
        seen.exact = [all("#tensor")[0].value, texts(".found code"), marked()];
        seen.said = texts(".found > span");
        search("nobody", "#tensor");
        seen.nobody = [marked(), texts("#owners-status")[0]];
        """
        + GRID.replace("RANK", str(ranks[-1])),
    )
    assert seen["both"] == [0, *ranks]
    assert seen["exact"] == ["fc.w", ["fc.w", "fc.w_moment"], list(ranks)]
    assert seen["said"][0] == said.replace("-", "\u2013")
    assert seen["nobody"] == [[], "No parameter or optimizer state matches"]
    assert ([text.replace("\u2013", "-") for text in seen["row"]], seen["across"], seen["column"]) == labels


def test_the_keyboard(browse, browser, page):
    def focused():
        return browser.value("document.activeElement.id || document.activeElement.textContent")

    browse(page)
    browser.press("Tab", "Enter")
    assert focused() == "search"

    browser.run('all("#skip")[0].focus(); window.stops = []; addEventListener("focusin", (e) => stops.push(e.target));')
    browser.press(*["Tab"] * 25)
    stops = browser.value("stops.map((node) => node.id || node.classList[0])")
    cards = browser.value('all(".step").length')
    assert [stops.count(name) for name in ("marker", "cause", "rank", "tensor", "search")] == [2, cards, 1, 1, 1]

    browser.run('all(".rank")[0].focus();')
    browser.press("ArrowDown", "ArrowRight", "Enter")
    assert browser.value(VIEW)["rank"] == "Rank 3 dp 1, mp 1"
    browser.run('all(".pass")[1].focus();')
    browser.press("ArrowDown", "Enter")
    assert browser.value('texts("#filter")')[0].startswith("amp: runs in float16")
    assert focused() == "ops"

    browser.run('all(".marker.after")[0].focus();')
    assert "curve peaks at" in browser.value('texts(".tip")')[0]
    browser.press("Enter")
    assert focused() == "peak-op"
    browser.run('all("#rows .gap:enabled")[0].focus();')
    browser.press("Enter")
    assert browser.value('document.activeElement.matches("#rows .row")')


def test_a_phone(browse, page):
    seen = browse(
        page,
        """
        const box = (node) => node.getBoundingClientRect();
        const hasText = (node) => [...node.childNodes].some((child) => child.data);
        const written = all("body *").filter((node) => box(node).width && hasText(node));
        const size = (node) => parseFloat(getComputedStyle(node).fontSize) * (node.getScreenCTM?.().a ?? 1);
        seen.smallest = Math.min(...written.map(size));
        seen.overflow = document.documentElement.scrollWidth - document.documentElement.clientWidth;
        const isCutOff = (node) => box(node).right > innerWidth;
        seen.outside = all("#chart text, #costs td, .pill, input, .toolbar button").filter(isCutOff).length;
        seen.code = Math.min(...all("#rows .changed code").map((node) => box(node).width));
        """,
        size=PHONE,
    )
    assert seen["smallest"] >= 11
    assert (seen["overflow"], seen["outside"]) == (0, 0)
    assert seen["code"] > PHONE[0] * 2 / 3
