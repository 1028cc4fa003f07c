// The title, the totals, the warnings, the costs and the notes.

const FEW_NOTES = 3;

function showSummary() {
  document.title = `meshpass: ${data.before} to ${data.after}`;
  byId("title").append(data.before, el("span", "faint", " \u2192 "), data.after);

  const changes = data.rows.filter((row) => KINDS.includes(row.kind));
  const ops = changes.filter((row) => row.tab !== "variables");
  const kinds = grouped(ops, (row) => row.kind);
  const ranks = data.mesh ? rankCount() : 1;
  const totals = `${counted(ops.length, "op")} and ${counted(changes.length - ops.length, "variable")} differ`;
  byId("totals").append(
    el("span", "", totals, ranks > 1 && ` on rank ${data.rank} of ${number(ranks)}`),
    ...KINDS.filter((kind) => kinds.has(kind)).map((kind) =>
      el("span", `pill ${kind}`, `${number(kinds.get(kind).length)} ${kind}`),
    ),
  );

  const warnings = byId("warnings");
  warnings.hidden = !data.warnings.length;
  warnings.firstChild.append(counted(data.warnings.length, "warning"));
  warnings.lastChild.append(...data.warnings.map((warning) => el("li", "", warning)));

  const notes = byId("notes");
  notes.hidden = !data.notes.length;
  notes.open = data.notes.length <= FEW_NOTES;
  notes.firstChild.append(el("b", "", counted(data.notes.length, "note")), el("span", "faint", data.notes.at(-1)));
  notes.lastChild.append(...data.notes.map((note) => el("li", "", note)));

  byId("costs").hidden = !data.costs;
  if (data.costs) byId("cost-table").append(costTable(data.costs));
}

function costTable({ header, rows }) {
  const line = ([title, before, after, change]) =>
    el(
      "tr",
      title === "memory: peak" ? "peak" : "",
      el("td", "", title),
      el("td", "faint", before),
      el("td", "", after),
      el("td", "", change && el("span", change.startsWith("-") ? "pill inserted" : "pill", change)),
    );
  return el("table", "", el("tr", "", ...header.map((title) => el("th", "", title))), ...rows.map(line));
}
