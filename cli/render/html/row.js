// One op or variable: its code before and after, and why it changed.

const FOLDERS = /^.*?[\\/](?=[^\\/]*:\d)/; // of `path/model.py:12: code`
const ELISION = /(\.\.\.\d+ more)/;

// `lists` are those that the line cuts short. They open below it, by themselves if they hold what is searched for.
function codeCell(row, side, words) {
  const pieces = row[side] ?? row.both;
  if (!pieces) return el("code", "absent");
  const lists = (row.lists?.[side] ?? []).map((at) => data.lists[at]);
  const toggles = [];
  let opened = null;
  const toggle = () => {
    opened?.remove();
    opened = opened ? null : el("span", "lists", ...lists.map((list) => highlight(el("span", "", list), words)));
    if (opened) cell.append(opened);
    for (const each of toggles) each.setAttribute("aria-expanded", opened !== null);
  };
  const elision = (text) => {
    const node = titled(button("elision", toggle, text), "Show or hide the whole list");
    node.setAttribute("aria-expanded", false);
    toggles.push(node);
    return node;
  };
  const parts = (text) => (lists.length ? text.split(ELISION).map((part, at) => (at % 2 ? elision(part) : part)) : [text]);
  const piece = (text) => (text[0] === " " ? parts(text.slice(1)) : el(text[0] === "t" ? "b" : "mark", "", ...parts(text.slice(1))));
  const cell = highlight(el("code", row.both ? `${side} both` : side, ...pieces.flatMap(piece)), words);
  if (row.depth) cell.style.setProperty("--depth", Math.min(row.depth, 8));
  if (words.some((word) => lists.some((list) => list.toLowerCase().includes(word)))) toggle();
  return cell;
}

// `alike` are the row and the repeats that are folded into it.
function rowNode(row, words = [], alike = []) {
  const tag = (pass) => el("span", `tag ${hue(pass)}`, pass);
  const reasons = (row.why ?? []).map((at) => el("div", "", tag(data.origins[at].pass), data.origins[at].reason));
  const source = data.sources[row.source];
  const line = source && titled(el("div", "source", source.replace(FOLDERS, "")), source);
  const why = el("div", "why", ...[...reasons, row.maker && tag(row.maker), line].map((part) => part && highlight(part, words)));
  const node = el(
    "div",
    `row ${row.kind}`,
    titled(el("span", "at", el("b", "", MARKS[row.kind]), row.at), row.kind),
    codeCell(row, "left", words),
    codeCell(row, "right", words),
    why,
  );
  if (alike.length > 1) {
    let repeats = null;
    const toggle = () => {
      if (repeats) repeats.remove();
      repeats = repeats ? null : el("div", "repeats", ...lazily(alike.slice(1), (each) => rowNode(each, words), PAGE));
      if (repeats) node.after(repeats);
      press(times, repeats !== null);
    };
    const times = titled(button("times", toggle, `\u00d7${number(alike.length)}`), "Show or hide the others like it");
    why.prepend(times);
  }
  return node;
}
