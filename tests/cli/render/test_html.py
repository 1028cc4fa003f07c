"""The HTML report, in Chromium and Firefox."""

import re
from collections import Counter

import pytest

from meshpass.cli.render.html import html
from meshpass.cli.render.report import Report
from meshpass.ir import Mesh
from meshpass.ir.manifest import Manifest, StateEntry
from meshpass.text import printable
from support.commands import manifest_of, passes, report, rewrite, run
from support.sketch import changed, diff_of, inserted, op, program

PIPELINE = ["--mesh", "dp=2,mp=2", *passes("tensor-parallel", "amp", "recompute", "sharding:stage=2")]


@pytest.fixture(scope="module")
def job():
    return rewrite("example:gpt", *PIPELINE)


@pytest.fixture(scope="module")
def page(job):
    return run("diff", "example:gpt", job, "--format", "html").stdout


@pytest.fixture(scope="module")
def expected(job):
    return report("diff", "example:gpt", job)


def test_the_same_input_gives_the_same_file_which_loads_nothing(job, page):
    assert page == run("diff", "example:gpt", job, "--format", "html").stdout
    assert page.startswith("<!doctype html>")
    assert "default-src 'none'" in page
    assert re.findall(r"https?://[^\"]*|\b(?:src|href)=|url\(", page) == ["http://www.w3.org/2000/svg"]


def test_counts_agree_with_the_json_report(browse, page, expected):
    seen = browse(
        page,
        """
        seen.pills = texts("#totals .pill");
        seen.passes = texts(".pass b");
        seen.options = texts(".pass code");
        click("#fold");
        for (const tab of ["main", "startup", "variables"]) {
          click("#tabs button", tab);
          shown();
          seen[tab] = all("#rows .row:not(.same)").map((row) => row.classList[1]);
        }
        """,
    )
    kinds = Counter(change["kind"] for change in expected["changes"])
    assert set(seen["pills"]) == {f"{count:,} {kind}" for kind, count in kinds.items()}
    assert seen["passes"][:4] == ["tensor-parallel", "amp", "recompute", "sharding"]
    assert seen["options"][:4] == ["", "", "", "stage=2"]
    for name in ("main", "startup"):
        assert seen[name] == [change["kind"] for change in expected["changes"] if change["program"] == name]
    assert Counter(seen["variables"]) == Counter(change["kind"] for change in expected["variables"])


def test_search_filters_and_unfolding(browse, page, expected):
    seen = browse(
        page,
        """
        const changes = () => shown("#rows .row:not(.same)").length;
        seen.folded = changes();
        seen.times = texts(".times")[0];
        click(".times");
        seen.oneOpen = changes();
        click(".times");
        seen.closed = changes();
        shown();
        exhaust("#rows .gap");
        seen.noGaps = changes();
        click("#fold");
        search("ALL_REDUCE( ring_id");
        seen.search = shown("#rows .right");
        search("no such thing");
        seen.nothing = [shown().length, texts("#matches")[0]];
        search("");
        click(".pass", "recompute");
        seen.pass = shown();
        click("#kinds button", "inserted");
        seen.inserted = shown("#rows .right");
        seen.invented = shown("#rows .source");
        click("#kinds button", "inserted");
        seen.promised = texts(".reason b")[texts(".reason span").indexOf("runs in float16")];
        click(".reason", "runs in float16");
        seen.reason = shown().length;
        seen.first = ["#rows .left mark", "#rows .right mark", "#rows .source"].map((each) => texts(each)[0]);
        click("#filter");
        seen.cleared = changes();
        """,
    )
    main = [change for change in expected["changes"] if change["program"] == "main"]
    assert seen["closed"] == seen["folded"] < len(main) / 2
    assert seen["oneOpen"] == seen["folded"] + int(seen["times"][1:]) - 1
    assert seen["noGaps"] == seen["cleared"] == len(main)
    assert seen["search"] == [change["op"] for change in main if change["type"] == "all_reduce"] != []
    assert seen["nothing"] == [0, "nothing matches"]
    assert all("recompute" in row for row in seen["pass"])
    replays = [change["op"] for change in main if (change["kind"], change.get("pass")) == ("inserted", "recompute")]
    assert seen["inserted"] == replays != []
    assert len(seen["pass"]) > len(replays)
    assert seen["invented"] == []
    assert seen["reason"] == int(seen["promised"])
    old, new, source = seen["first"]
    assert new == f"{old}.float16"
    assert re.match(r"export\.py:\d+: \S", source)


def test_the_mesh_and_the_chart(browse, job, page):
    seen = browse(
        page,
        """
        click(".rank", "rank 3");
        seen.peers = texts(".rank.peer b");
        seen.rank = texts("#rank")[0];
        seen.shares = all("#tensors summary").map((node) => [...node.childNodes].map((part) => part.textContent));
        seen.labels = texts("#chart text");
        seen.peaks = texts(".peak td").slice(1, 3);
        seen.points = all("#chart polyline").map((line) => [...line.points].map((point) => point.x));
        """,
    )
    assert seen["peers"] == ["rank 1", "rank 2", "rank 3"]
    assert "(dp): 1, 3" in seen["rank"]
    assert "(mp): 2\u20133" in seen["rank"]
    state = manifest_of(job)["state"].values()
    shares = {title: int(count) for count, title, _ in seen["shares"]}
    assert sum(shares.values()) == len(state)
    assert shares["owned by other ranks"] == sum(3 not in entry["ranks"] for entry in state)
    columns = sum(len(entry["ranks"]) == 4 and entry["dims_mapping"] == [-1, 1] for entry in state)
    assert shares["held: shard 2/2 of dimension 1"] == columns
    assert {"forward", "backward", "update", *seen["peaks"]} <= set(seen["labels"])
    before, after = seen["points"]
    assert (before, after) == (sorted(before), sorted(after))
    assert before[0] == after[0] < after[-1] == before[-1]


def test_names_stay_text(browse):
    names = [
        "<script>",
        "</script><img src=x onerror=alert(1)>",
        "<!--",
        "$data &amp; \x1b[2J\u202e\ud800",
        "__proto__",
    ]
    stacks = {name: [f'  File "m{name}", line 1, in f', f"    {name}"] for name in names}
    before = [op("relu", f"y{at}", "x", scale=at, op_callstack=stacks[name]) for at, name in enumerate(names)]
    after = [inserted(op(name, name, "x"), name, name) for name in names]
    after += [changed(made.with_attrs({"label": name}), "amp", name) for made, name in zip(before, names)]
    state = {name: StateEntry(name, [0], [0]) for name in names}
    manifest = Manifest(exists=True, mesh=Mesh((names[1],), (1024,)), rings={1: [list(range(1024))]}, state=state)
    diff = diff_of(program(before), program(after))
    seen = browse(
        html(Report(*names[:2], diff, 0, manifest, tuple(names), notes=tuple(names), full=True)),
        """
        for (const each of ["#rows .right b", ".pass b", ".reason span", "#notes li", ".names code", ".source", "h1"])
          seen[each] = texts(each);
        click("#tabs button", "variables");
        seen.variables = texts("#rows .right");
        seen.elements = [all("script").length, all("img").length, all(".square").length];
        """,
    )
    assert seen["elements"] == [2, 0, 1024]  # the data and the page's script
    assert seen["h1"] == [f"{names[0]} \u2192 {names[1]}"]
    for name in map(printable, names):
        for place in ("#rows .right b", ".pass b", ".reason span", "#notes li"):
            assert name in seen[place]
        assert name in seen[".names code"]
        assert any(line.endswith(f":1: {name}") for line in seen[".source"])
        assert any(line.startswith(f"{name}: ") for line in seen["variables"])


def test_no_difference_no_costs_and_no_manifest(browse):
    same = program([op("relu", "a", "x")])
    seen = browse(html(Report("a", "b", diff_of(same, same))), "seen.text = document.body.innerText;")
    assert "0 ops and 0 variables differ" in seen["text"]
    assert "1 unchanged op" in seen["text"]
    assert "What it costs" not in seen["text"]
    assert "Who owns what" not in seen["text"]
