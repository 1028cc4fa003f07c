// A card for each pass. Its name and its reasons filter the ops.

function filterBy(cause) {
  view.cause = cause === view.cause ? null : cause;
  for (const node of byId("steps").querySelectorAll(".cause")) press(node, node === view.cause?.node);
  showOps();
  if (view.cause) byId("ops").scrollIntoView();
}

function causeButton(classes, title, fits, ...children) {
  const cause = { title, fits };
  cause.node = titled(button(`cause ${classes}`, () => filterBy(cause), ...children), `Show only ${title}`);
  return cause.node;
}

function stepCard({ pass, place, options, counts, reasons }) {
  const name = pass ?? "no known pass";
  const fits = (row) =>
    pass === null ? row.unexplained : row.maker === pass || row.why?.some((at) => data.origins[at].pass === pass);
  const reason = ({ text, count, origins }) => {
    const own = new Set(origins);
    const gives = (row) => row.why?.some((at) => own.has(at));
    return causeButton("reason", `${name}: ${text}`, gives, el("b", "", number(count)), el("span", "", text));
  };
  const pills = KINDS.filter((kind) => counts[kind]).map((kind) => el("span", `pill ${kind}`, `${number(counts[kind])} ${kind}`));
  const heading = [place && el("i", "", String(place)), el("b", "", name), el("code", "faint", options.join("; "))];
  return el(
    "section",
    `card step ${hue(pass)}`,
    causeButton("pass", name, fits, ...heading),
    el("div", "pills", ...(pills.length ? pills : [el("span", "faint", "no op differs")])),
    el("div", "reasons", ...lazily(reasons, reason, 50)),
  );
}

function showSteps() {
  byId("steps").hidden = !data.steps.length;
  byId("steps").append(...data.steps.map(stepCard));
}
