// A pipeline's stages, each with its forward and backward passes along a line of time.

const MOST_NUMBERED = 32; // passes of one stage. More are too narrow for a number

function showStages() {
  const { labels, passes, bubble } = data.stages;
  const card = byId("stages");
  const length = passes.reduce((most, own) => Math.max(most, own.at(-1)?.[3] ?? 0), 1);
  const box = ([name, index, start, end], _, own) => {
    const node = el("i", name === "forward" ? "activations" : "gradients", own.length <= MOST_NUMBERED && `${index}`);
    node.style.left = `${(100 * start) / length}%`;
    node.style.width = `${(100 * (end - start)) / length}%`;
    return titled(node, `${name} pass of micro-batch ${index}`);
  };
  card.hidden = false;
  card.querySelector("small").append(
    el("span", "key activations", "forward"),
    el("span", "key gradients", "backward"),
    el("span", "", `bubble ${bubble}`),
  );
  labels.forEach(({ ranks, end }, stage) =>
    card.lastChild.append(
      el("span", "", el("b", "", `stage ${stage}`), el("span", "faint", ` ranks ${ranks}, ends at `), el("code", "", end)),
      el("div", "turns", ...passes[stage].map(box)),
    ),
  );
}
