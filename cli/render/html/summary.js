// The title, the totals, the verdict, the warnings, the settings, the costs, the counts and the notes.

const FEW_NOTES = 3;

function showSummary() {
  document.title = `meshpass: ${data.before} to ${data.after}`;
  byId("title").append(data.before, el("span", "faint", " \u2192 "), data.after);

  const changes = data.rows.filter((row) => KINDS.includes(row.kind));
  const ops = changes.filter((row) => row.tab !== "variables");
  const kinds = grouped(ops, (row) => row.kind);
  const ranks = data.mesh ? rankCount() : 1;
  const totals = `${counted(ops.length, "op")} and ${counted(changes.length - ops.length, "variable")} differ`;
  const scope = ops.some((row) => row.tab === "startup") ? " in main and startup" : "";
  byId("totals").append(
    el("span", "", totals, scope, ranks > 1 && ` on rank ${data.rank} of ${number(ranks)}`),
    ...KINDS.filter((kind) => kinds.has(kind)).map((kind) =>
      el("span", `pill ${kind}`, `${number(kinds.get(kind).length)} ${kind}`),
    ),
  );

  showList("failures", "Failed", data.failures);
  showList("warnings", counted(data.warnings.length, "warning"), data.warnings);
  showList("passed", "Passed", data.passed);
  byId("filtered").hidden = !data.filter;
  byId("filtered").append("Only the changes that fit ", el("code", "", data.filter), " are shown.");
  byId("settings").hidden = !data.settings;
  if (data.settings) byId("settings").append(summaryTable(data.settings));
  byId("counts").firstChild.append(data.sums);
  byId("counts").lastChild.append(summaryTable(data.counts, ([title]) => (title.startsWith(" ") ? "part" : "total")));

  const notes = byId("notes");
  notes.hidden = !data.notes.length;
  notes.open = data.notes.length <= FEW_NOTES;
  notes.firstChild.append(el("b", "", counted(data.notes.length, "note")), el("span", "faint", data.notes.at(-1)));
  notes.lastChild.append(...data.notes.map((note) => el("li", "", note)));

  byId("costs").hidden = !data.costs;
  if (data.costs) byId("cost-table").append(costTable(data.costs), ...data.sizes.map((text) => el("p", "faint", text)));
}

function showList(id, title, texts) {
  byId(id).hidden = !texts.length;
  byId(id).firstChild.append(title);
  byId(id).lastChild.append(...texts.map((text) => el("li", "", text)));
}

function summaryTable({ header, rows, numeric }, rowClass = () => "", content = (text) => text) {
  const cell = (tag, child, column) => el(tag, numeric.includes(column) ? "" : "words", child);
  const line = (row) => el("tr", rowClass(row), ...row.map((text, at) => cell("td", content(text, at, row), at)));
  return el("table", "", el("tr", "", ...header.map((title, at) => cell("th", title, at))), ...rows.map(line));
}

function costTable(table) {
  // Fewer FLOPs or bytes sent may only mean fewer batches, so only memory is coloured as better.
  const colour = ([title, , , change]) =>
    change.endsWith("worse") ? "removed" : title.startsWith("memory") && change.startsWith("-") ? "inserted" : "";
  const content = (text, column, row) =>
    text && column === 3 ? el("span", `pill ${colour(row)}`, text) : [1, 4].includes(column) ? el("span", "faint", text) : text;
  return summaryTable(table, ([title]) => (title === "memory: peak" ? "peak" : ""), content);
}
