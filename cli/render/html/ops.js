// The list of ops or variables, filtered and folded.

const CONTEXT = 1;
const PAGE = 100;
const OPS_VIEW = ["tab", "search", "kinds", "pass", "reason", "fold", "peak"];
const tabs = grouped(data.rows, (row) => row.tab);

const isChange = (row) => KINDS.includes(row.kind);
const pickedPeak = () => data.peaks.find((peak) => peak.side === view.peak);

function searchText(row) {
  const code = [row.left, row.right, row.both].map((side) => side?.map((piece) => piece.slice(1)).join(""));
  const lists = Object.values(row.lists ?? {}).flat().map((index) => data.lists[index]);
  const why = (row.why ?? []).map((index) => `${data.origins[index].pass}: ${data.origins[index].reason}`);
  return [...code, ...lists, ...why, row.maker, data.sources[row.source]].join("\n").toLowerCase();
}

// Only a search finds unchanged ops.
function matches(row, { words, kinds, cause }) {
  if (row.kind === "hidden" || (kinds.length && !kinds.includes(row.kind))) return false;
  if (cause && !cause.fits(row)) return false;
  if (!words.length) return isChange(row);
  row.text ??= searchText(row);
  return words.every((word) => row.text.includes(word));
}

function gapNode(rows) {
  const shown = rows.filter((row) => row.kind !== "hidden");
  const changes = shown.filter(isChange).length;
  const parts = [
    [shown.length - changes, "unchanged op"],
    [changes, "repeat"],
    [rows.length - shown.length, "filtered change"],
  ];
  const text = parts.filter(([count]) => count).map(([count, noun]) => counted(count, noun));
  const gap = button("gap", () => replace(gap, lazily(shown, (row) => rowNode(row), PAGE)), text.join(", "));
  gap.disabled = !shown.length;
  return gap;
}

// Says which op is at the peak, and why the list would not show it otherwise.
function peakNode({ side, type, text, rank, listed, row }) {
  const kind = data.rows[row]?.kind;
  const sentences = [
    `The "${side}" curve peaks at ${type}.`,
    rank !== listed && `That is on rank ${rank}. This list is of rank ${listed},`,
    rank !== listed && `which ${kind ? "runs the same op" : "does not run this op"}. Use --rank ${rank} for that rank's list.`,
    kind === "same" && "The op is unchanged.",
    kind === "hidden" && "The op differs, but the command's filters leave it out of the list.",
  ];
  const node = el("div", `peak-op ${side}`, el("p", "", sentences.filter(Boolean).join(" ")));
  node.append(kind ? rowNode(data.rows[row]) : el("code", "", text));
  return Object.assign(node, { id: "peak-op", tabIndex: -1 });
}

// For each line of the list, a function that builds its node. The first page is long enough to reach the peak's op.
function layOut(rows, found, words, inContext) {
  const peak = pickedPeak();
  const target = data.rows[peak?.row];
  const groups = grouped(found, (row) => (view.fold === "yes" && isChange(row) && row !== target ? row.group : row));
  const leaders = new Map([...groups.values()].map((alike) => [alike[0], alike]));
  if (target) leaders.set(target, []);
  const near = (at) => rows.slice(Math.max(at - CONTEXT, 0), at + CONTEXT + 1).some((row) => leaders.has(row));
  const peakLine = () => peakNode(peak);
  const lines = peak && !target ? [peakLine] : [];
  let skipped = [];
  let role = null;
  const endGap = () => {
    if (inContext && skipped.length) lines.push(gapNode.bind(null, skipped));
    skipped = [];
  };
  rows.forEach((row, at) => {
    if (!leaders.has(row) && !(inContext && row.kind === "same" && near(at))) return skipped.push(row);
    endGap();
    if (row.role !== role) lines.push(() => el("div", "role", row.role));
    role = row.role;
    lines.push(row === target ? peakLine : () => rowNode(row, words, leaders.get(row)));
  });
  endGap();
  const first = lines.indexOf(peakLine) + 1;
  return [...lines.slice(0, first).map((build) => build()), ...lazily(lines, (build) => build(), PAGE, first)];
}

function pickedFilter({ search, pass, reason, kinds }) {
  const picked = KINDS.filter((kind) => kinds.split(",").includes(kind));
  return { words: wordsOf(search), kinds: picked, cause: causes.find((cause) => cause.pass === pass && cause.reason === reason) };
}

// The picked tab, or else the first in which something matches.
function tabWithMatches(wanted) {
  const filter = pickedFilter(wanted);
  const names = [...tabs.keys()];
  return [wanted.tab, ...names].find((tab) => tabs.get(tab)?.some((row) => matches(row, filter))) ?? names[0];
}

function showOps() {
  const filter = pickedFilter(view);
  const isFiltered = Boolean(filter.words.length || filter.kinds.length || filter.cause);
  const found = new Map([...tabs].map(([tab, rows]) => [tab, rows.filter((row) => matches(row, filter))]));
  const tab = tabs.has(view.tab) ? view.tab : tabWithMatches(view);
  for (const node of byId("tabs").children) {
    press(node, node.value === tab);
    node.lastChild.textContent = number(found.get(node.value).length);
  }
  for (const node of byId("kinds").children) press(node, filter.kinds.includes(node.value));
  for (const cause of causes) if (cause.node) press(cause.node, cause === filter.cause);
  press(byId("fold"), view.fold === "yes");
  byId("filter").hidden = !filter.cause;
  byId("filter").textContent = filter.cause ? `${filter.cause.title} \u00d7` : "";
  const own = found.get(tab) ?? [];
  const distinct = new Set(own.map((row) => row.group ?? row)).size;
  byId("matches").textContent = !own.length
    ? `nothing ${isFiltered ? "matches" : "differs"}`
    : view.fold === "yes" ? `${number(own.length)} folded into ${number(distinct)}` : "";
  byId("rows").replaceChildren(...layOut(tabs.get(tab) ?? [], own, filter.words, tab !== "variables" && !isFiltered));
}

// A new list is read from its top. After a reload or a step back, the browser finds the reader's place instead.
function changeOps(changes, box) {
  changeView({ ...changes, peak: "" }, box);
  if (byId("ops").getBoundingClientRect().top < 0) byId("ops").scrollIntoView();
}

// A new filter leaves a tab in which nothing matches.
function filterOps(changes, box) {
  const tab = view.tab && tabWithMatches({ ...view, ...changes });
  changeOps({ ...changes, tab }, box);
}

function goToOps() {
  const node = byId("peak-op") ?? byId("ops");
  node.scrollIntoView({ block: node.id === "ops" ? "start" : "center" });
  node.focus({ preventScroll: true });
}

function goToPeak(side) {
  changeView({ tab: "main", search: "", kinds: "", pass: "", reason: "", peak: side });
  goToOps();
}

function setUpOps() {
  const add = (id, value, ...rest) => byId(id).append(Object.assign(button(...rest), { value }));
  const toggled = (kind) => KINDS.filter((each) => view.kinds.split(",").includes(each) !== (each === kind)).join(",");
  for (const tab of tabs.keys()) add("tabs", tab, "", () => changeOps({ tab }), tab, el("small"));
  for (const kind of KINDS) add("kinds", kind, kind, () => filterOps({ kinds: toggled(kind) }), kind);
  byId("fold").addEventListener("click", () => changeOps({ fold: view.fold === "yes" ? "no" : "yes" }));
  byId("filter").addEventListener("click", () => {
    filterOps({ pass: "", reason: "" });
    goToOps();
  });
  bindBox(byId("search"), "search", filterOps);
  watch(OPS_VIEW, showOps);

  const goToSearch = () => {
    byId("ops").scrollIntoView();
    byId("search").focus({ preventScroll: true });
  };
  byId("skip").addEventListener("click", goToSearch);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
    event.preventDefault();
    goToSearch();
  });
}
