// The ops and the variables side by side, filtered and folded.

const CONTEXT = 1;
const PAGE = 100;
const FOLDERS = /^.*?[\\/](?=[^\\/]*:\d)/; // of `path/model.py:12: code`
const tabs = grouped(data.rows, (row) => row.tab);
const view = { tab: null, words: [], kinds: new Set(), cause: null, fold: !data.full };

const isChange = (row) => KINDS.includes(row.kind);
const isFiltered = () => view.words.length > 0 || view.kinds.size > 0 || view.cause !== null;

function searchText(row) {
  const code = [row.left, row.right, row.both].map((side) => side?.map((piece) => piece.slice(1)).join(""));
  const why = (row.why ?? []).map((index) => `${data.origins[index].pass}: ${data.origins[index].reason}`);
  return [...code, ...why, row.maker, data.sources[row.source]].join("\n").toLowerCase();
}

// Only a search finds unchanged ops.
function matches(row) {
  if (row.kind === "hidden" || (view.kinds.size && !view.kinds.has(row.kind))) return false;
  if (view.cause && !view.cause.fits(row)) return false;
  if (!view.words.length) return isChange(row);
  row.text ??= searchText(row);
  return view.words.every((word) => row.text.includes(word));
}

function codeCell(pieces, side, depth) {
  const piece = (text) => (text[0] === " " ? text.slice(1) : el(text[0] === "t" ? "b" : "mark", "", text.slice(1)));
  const cell = el("code", pieces ? side : "absent", ...(pieces ?? []).map(piece));
  if (depth) cell.style.setProperty("--depth", Math.min(depth, 8));
  return cell;
}

function rowNode(row, alike = []) {
  const tag = (pass) => el("span", `tag ${hue(pass)}`, pass);
  const reasons = (row.why ?? []).map((at) => el("div", "", tag(data.origins[at].pass), data.origins[at].reason));
  const source = data.sources[row.source];
  const line = source && titled(el("div", "source", source.replace(FOLDERS, "")), source);
  const why = el("div", "why", ...reasons, row.maker && tag(row.maker), line);
  const node = el(
    "div",
    `row ${row.kind}`,
    titled(el("span", "at", el("b", "", MARKS[row.kind]), row.at), row.kind),
    codeCell(row.left ?? row.both, "left", row.depth),
    codeCell(row.right ?? row.both, "right", row.depth),
    why,
  );
  if (alike.length > 1) {
    let repeats = null;
    const toggle = () => {
      if (repeats) repeats.remove();
      repeats = repeats ? null : el("div", "repeats", ...lazily(alike.slice(1), (each) => rowNode(each), PAGE));
      if (repeats) node.after(repeats);
      press(times, repeats !== null);
    };
    const times = titled(button("times", toggle, `\u00d7${number(alike.length)}`), "Show or hide the others like it");
    why.prepend(times);
  }
  return node;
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
  const gap = button("gap", () => gap.replaceWith(...lazily(shown, (row) => rowNode(row), PAGE)), text.join(", "));
  gap.disabled = !shown.length;
  return gap;
}

// A function for each line of the list, which builds its node.
function layOut(rows, found) {
  const groups = grouped(found, (row) => (view.fold && isChange(row) ? row.group : row));
  const leaders = new Map([...groups.values()].map((alike) => [alike[0], alike]));
  const inContext = view.tab !== "variables" && !isFiltered();
  const near = (at) => rows.slice(Math.max(at - CONTEXT, 0), at + CONTEXT + 1).some((row) => leaders.has(row));
  const lines = [];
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
    lines.push(() => rowNode(row, leaders.get(row)));
  });
  endGap();
  return lines;
}

// With `follow`, it leaves a tab in which nothing matches.
function showOps(follow = true) {
  const found = new Map([...tabs].map(([tab, rows]) => [tab, rows.filter(matches)]));
  if (follow && !found.get(view.tab)?.length) {
    view.tab = [...found.keys()].find((tab) => found.get(tab).length) ?? view.tab ?? [...tabs.keys()][0];
  }
  for (const node of byId("tabs").children) {
    press(node, node.value === view.tab);
    node.lastChild.textContent = number(found.get(node.value).length);
  }
  for (const node of byId("kinds").children) press(node, view.kinds.has(node.value));
  press(byId("fold"), view.fold);
  byId("filter").hidden = !view.cause;
  byId("filter").textContent = view.cause ? `${view.cause.title} \u00d7` : "";
  const own = found.get(view.tab) ?? [];
  const distinct = new Set(own.map((row) => row.group ?? row)).size;
  byId("matches").textContent = !own.length
    ? `nothing ${isFiltered() ? "matches" : "differs"}`
    : view.fold ? `${number(own.length)} folded into ${number(distinct)}` : "";
  byId("rows").replaceChildren(...lazily(layOut(tabs.get(view.tab) ?? [], own), (build) => build(), PAGE));
  if (byId("ops").getBoundingClientRect().top < 0) byId("ops").scrollIntoView();
}

function setUpOps() {
  const then = (change, follow) => () => {
    change();
    showOps(follow);
  };
  const add = (id, value, ...rest) => byId(id).append(Object.assign(button(...rest), { value }));
  for (const tab of tabs.keys()) add("tabs", tab, "", then(() => (view.tab = tab), false), tab, el("small"));
  for (const kind of KINDS) add("kinds", kind, kind, then(() => view.kinds.delete(kind) || view.kinds.add(kind)), kind);
  const search = byId("search");
  search.addEventListener("input", then(() => (view.words = search.value.toLowerCase().split(/\s+/).filter(Boolean))));
  byId("fold").addEventListener("click", then(() => (view.fold = !view.fold), false));
  byId("filter").addEventListener("click", () => filterBy(null));
  showOps();
}
