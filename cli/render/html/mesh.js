// The ranks as a grid, and the memory, rings and tensors of the one that is picked.

const MEMORY = data.mesh?.kinds;
const ELSEWHERE = "owned by other ranks";
const MOST_CARDS = 16; // more ranks are drawn as squares, shaded by their peak

const ringsOf = (rank) =>
  data.mesh.rings
    .map(({ id, groups }) => ({ id, group: groups.find((group) => group.includes(rank)) }))
    .filter((ring) => ring.group);

const placeText = (rank) => positions(rank).map((at, axis) => `${data.mesh.axes[axis].name} ${at}`).join(", ");

function showMesh() {
  const { axes, costs } = data.mesh;
  const ranks = Array.from({ length: rankCount() }, (_, rank) => rank);
  const measured = Object.values(costs).map(({ memory }) => memory);
  const widest = measured.reduce((most, memory) => Math.max(most, MEMORY.reduce((sum, kind) => sum + memory[kind][0], 0)), 1);
  const fullest = measured.reduce((most, memory) => Math.max(most, memory.peak[0]), 1);
  const asCards = ranks.length <= MOST_CARDS;

  const bar = (memory) =>
    MEMORY.map((kind) => {
      const part = titled(el("i", kind), `${kind}: ${memory[kind][1]}`);
      part.style.width = `${(100 * memory[kind][0]) / widest}%`;
      return part;
    });
  const cells = ranks.map((rank) => {
    const memory = costs[rank]?.memory;
    const cell = button(asCards ? "rank" : "square", () => changeView({ rank: String(rank) }));
    if (asCards) {
      cell.append(el("span", "line", el("b", "", `rank ${rank}`), el("span", "faint", placeText(rank))));
      if (memory) cell.append(el("span", "bar", ...bar(memory)), el("span", "faint", `peak ${memory.peak[1]}`));
    } else cell.style.setProperty("--full", `${memory ? 10 + (30 * memory.peak[0]) / fullest : 0}%`);
    return titled(cell, `rank ${rank}: ${placeText(rank)}${memory ? `, peak ${memory.peak[1]}` : ""}`);
  });

  function showPicked() {
    const rank = ranks.find((each) => String(each) === view.rank) ?? data.rank;
    const peers = new Set(ringsOf(rank).flatMap((ring) => ring.group));
    cells.forEach((cell, other) => {
      press(cell, other === rank);
      cell.classList.toggle("peer", peers.has(other));
    });
    showRank(rank);
    showTensors(rank);
  }

  const grid = asCards ? cardGrid(cells) : labelledGrid(cells);
  const hint = `${asCards ? "" : "Stronger colour is more memory. "}${asCards ? "Dashed" : "Underlined"} ranks share a ring with the one you pick.`;
  byId("ranks").append(grid, ranks.length > 1 ? el("p", "faint", hint) : "");
  byId("mesh-legend").append([counted(ranks.length, "rank"), ...axes.map(({ name, size }) => `${name}=${size}`)].join(" \u00b7 "));
  watch(["rank"], showPicked);
  byId("tensor").hidden = !data.mesh.tensors.length;
  bindBox(byId("tensor"), "tensor");
  watch(["tensor"], () => showOwners(cells));
}

// A row is a whole number of groups of the last axis, where they fit.
function cardGrid(cells) {
  const last = data.mesh.axes.at(-1)?.size ?? 1;
  const columns = last > 4 ? 4 : last > 1 && cells.length <= 4 ? last : last * Math.floor(4 / last);
  const grid = el("div", "cards", ...cells);
  grid.style.setProperty("--columns", Math.min(columns, cells.length));
  return oneTabStop(grid, columns);
}

const fact = (name, value, classes = "") => el("div", "line", el("span", classes, name), el("span", "faint", value));

function showRank(rank) {
  const costs = data.mesh.costs[rank];
  const rings = ringsOf(rank).map(({ id, group }) => {
    const ends = [positions(group[0]), positions(group.at(-1))];
    const along = data.mesh.axes.filter((_, axis) => ends[0][axis] !== ends[1][axis]).map((axis) => axis.name);
    const [collectives, sent] = costs?.rings[id] ?? [];
    const line = fact(`ring ${id} (${along.join(", ")}): ${listText(group)}`, sent && `sends ${sent}`);
    return titled(line, counted(group.length, "rank") + (sent ? `, ${counted(collectives, "collective")} an update` : ""));
  });
  const memory = costs ? MEMORY.map((kind) => fact(kind, costs.memory[kind][1], `key ${kind}`)) : [];
  const title = titled(el("h3", "", `Rank ${rank} `, el("span", "faint", placeText(rank))), "Each kind of memory is at its own most, so they add up to more than the peak");
  byId("rank").replaceChildren(title, ...memory, ...rings);
}

function showTensors(rank) {
  const { axes, tensors, owners } = data.mesh;
  if (!tensors.length) return;
  const place = positions(rank);
  const owns = owners.map((ranks) => ranks.includes(rank));
  const standing = ({ splits, owners: set, perReplica, slices }) => {
    if (!owns[set] && !perReplica) return ELSEWHERE;
    const shards = splits.flatMap((axis, dimension) => {
      const count = axes[axis]?.name === "dp" ? slices : axes[axis]?.size;
      return count ? [`shard ${(place[axis] % count) + 1}/${count} of dimension ${dimension}`] : [];
    });
    const everywhere = owners[set].length === rankCount();
    const whose = perReplica ? "kept by each replica" : everywhere ? "held" : "owned";
    return shards.length ? `${whose}: ${shards.join(", ")}` : `${whose} whole`;
  };
  const name = (alike) =>
    titled(
      el("code", "", alike.length > 1 ? `${alike[0].like} \u00d7${alike.length}` : alike[0].name),
      alike.map((tensor) => tensor.name).join("\n"),
    );
  const groups = [...grouped(tensors, standing)].sort(([a], [b]) => (a === ELSEWHERE) - (b === ELSEWHERE) || (a < b ? -1 : 1));
  const lists = groups.map(([title, members]) => {
    const names = el("div", "names", ...lazily([...grouped(members, (tensor) => tensor.like).values()], name, 200));
    const summary = el("summary", "", el("b", "", number(members.length)), title, el("code", "faint", members[0].name));
    return el("details", "", summary, names);
  });
  const title = el("h3", "", `Its share of ${counted(tensors.length, "tensor")}`);
  const meaning = "Held: every rank has it, or a shard. Owned: a checkpoint reads it from only some ranks";
  byId("tensors").replaceChildren(titled(title, meaning), ...lists);
}
