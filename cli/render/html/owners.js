// The search for a tensor's ranks.

const FEWEST_REPEATS = 5;

// Runs of ranks are written by their ends, and so are runs that repeat at an even spacing.
function listText(numbers) {
  const runs = [];
  for (const rank of numbers) {
    if (runs.at(-1)?.last === rank - 1) runs.at(-1).last = rank;
    else runs.push({ first: rank, last: rank });
  }
  const text = ({ first, last }) => (last > first ? `${first}\u2013${last}` : first);
  const parts = [];
  for (let from = 0; from < runs.length; ) {
    const step = runs[from + 1]?.first - runs[from].first;
    const repeats = (at) => runs[at + 1]?.first === runs[at].first + step && runs[at + 1].last === runs[at].last + step;
    let to = from;
    while (repeats(to)) to++;
    if (to - from + 1 < FEWEST_REPEATS) to = from;
    parts.push(text(runs[from]), ...(to > from ? [text(runs[from + 1]), "\u2026", text(runs[to])] : []));
    from = to + 1;
  }
  return parts.join(", ");
}

function ownersText({ owners, splits, perReplica }) {
  const { axes } = data.mesh;
  const ranks = data.mesh.owners[owners];
  const places = ranks.map(positions);
  const where = axes.flatMap(({ name, size }, axis) => {
    const own = [...new Set(places.map((place) => place[axis]))].sort((a, b) => a - b);
    return own.length < size ? `${name} ${listText(own)}` : [];
  });
  const some = `${ranks.length > 1 ? "ranks" : "rank"} ${listText(ranks)}${where.length ? ` (${where.join("; ")})` : ""}`;
  const whose = ranks.length === rankCount() ? "every rank" : some;
  const shards = splits.flatMap((axis, dimension) => (axes[axis] ? `dimension ${dimension} split along ${axes[axis].name}` : []));
  return [perReplica ? `each replica has its own, saved from ${whose}` : whose, ...shards].join("; ");
}

// A whole name stands for that tensor alone, though the names of its optimizer state begin with it.
function showOwners(cells) {
  const { tensors, owners } = data.mesh;
  const words = wordsOf(view.tensor);
  const found = words.length ? tensors.filter(({ name }) => words.every((word) => name.toLowerCase().includes(word))) : [];
  const exact = found.filter(({ name }) => name === view.tensor.trim());
  const meant = exact.length ? exact : found;
  const ranks = new Set([...new Set(meant.map((tensor) => tensor.owners))].flatMap((set) => owners[set]));
  cells.forEach((cell, rank) => cell.classList.toggle("owner", ranks.has(rank)));
  byId("ranks").classList.toggle("searched", words.length > 0);
  byId("tensors").hidden = words.length > 0;

  const line = (tensor) =>
    button("found", () => changeView({ tensor: tensor.name }), highlight(el("code", "", tensor.name), words), el("span", "", ownersText(tensor)));
  const subject = meant.length === 1 ? meant[0].name : counted(meant.length, "tensor");
  const status = found.length ? `${subject}: on ${counted(ranks.size, "rank")}, marked in the mesh` : "No parameter or optimizer state matches";
  const hadFocus = byId("owners").contains(document.activeElement);
  byId("owners-status").textContent = words.length ? status : "";
  byId("owners").replaceChildren(...lazily([...new Set([...exact, ...found])], line, 50));
  if (hadFocus) byId("owners").firstChild?.focus();
}
