// The ranks as a grid. The mesh's last axes run across it and the others down, each with its labels.

const MOST_NUMBERED_RANKS = 256;

const rankCount = () => data.mesh.axes.reduce((count, axis) => count * axis.size, 1);

function positions(rank) {
  let stride = rankCount();
  return data.mesh.axes.map(({ size }) => Math.floor(rank / (stride /= size)) % size);
}

// For each axis, how many of its positions lie in one row. An axis that is too long for a row or a column is wrapped.
function positionsInRow() {
  const room = rankCount() <= 64 ? 8 : rankCount() <= MOST_NUMBERED_RANKS ? 16 : 32;
  let columns = 1;
  let isFull = false;
  const across = data.mesh.axes.toReversed().map(({ size }) => {
    if (isFull) return 1;
    isFull = columns * size > room;
    const count = !isFull ? size : rankCount() / columns > room ? Math.floor(room / columns) : 1;
    columns *= count;
    return count;
  });
  return across.reverse();
}

// `cells` has a node for each rank.
function labelledGrid(cells) {
  const { axes } = data.mesh;
  const across = positionsInRow();
  const columns = across.reduce((product, count) => product * count);
  const isNumbered = cells.length <= MOST_NUMBERED_RANKS;
  const grid = el("div", isNumbered ? "squares numbered" : "squares");
  grid.style.setProperty("--columns", columns);
  const label = (text, classes, column) => {
    const node = el("span", classes, text);
    node.style.gridColumn = column;
    grid.append(node);
  };

  let span = columns;
  axes.forEach(({ name, size }, axis) => {
    const count = across[axis];
    if (count === 1) return;
    span /= count;
    const isCrowded = !isNumbered && span === 1 && (count > 10 || count < size);
    const step = isCrowded ? 4 * span : span;
    label(name, "axis", 1);
    for (let at = 0; at < columns; at += step) {
      const text = `${count < size ? "+" : ""}${(at / span) % count}`;
      label(text, step > 1 ? "tick wide" : "tick", `${at + 2} / span ${Math.min(step, columns - at)}`);
    }
  });

  const rowName = (place) =>
    axes.flatMap(({ name, size }, axis) => {
      const [at, count] = [place[axis], across[axis]];
      if (count === size) return [];
      const last = Math.min(at + count, size) - 1;
      return `${name} ${last > at ? `${at}\u2013${last}` : at}`;
    });
  cells.forEach((cell, rank) => {
    const place = positions(rank);
    if (place.every((at, axis) => at % across[axis] === 0)) label(rowName(place).join(", "), "axis", 1);
    if (isNumbered) cell.append(rank);
    grid.append(cell);
  });
  return oneTabStop(grid, columns);
}
