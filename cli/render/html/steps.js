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
  const name = pass ?? data.unexplained;
  const fits = (row) =>
    pass === null ? row.unexplained : row.maker === pass || row.why?.some((at) => data.origins[at].pass === pass);
  const reason = ({ text, count, origins }) => {
    const own = new Set(origins);
    const gives = (row) => row.why?.some((at) => own.has(at));
    return causeButton("reason", `${name}: ${text}`, gives, el("b", "", number(count)), el("span", "", text));
  };
  const pills = Object.entries(counts).map(([program, kinds]) => {
    const pill = (kind) => kinds[kind] && el("span", `pill ${kind}`, `${number(kinds[kind])} ${kind}`);
    return el("div", "pills", el("span", "faint", program), ...KINDS.map(pill));
  });
  const none = data.filter ? `no change fits ${data.filter}` : "no op differs";
  const heading = [place && el("i", "", String(place)), el("b", "", name), el("code", "faint", options.join("; "))];
  return el(
    "section",
    `card step ${hue(pass)}`,
    causeButton("pass", name, fits, ...heading),
    ...(pills.length ? pills : [el("div", "pills faint", none)]),
    el("div", "reasons", ...lazily(reasons, reason, 50)),
  );
}

function showSteps() {
  byId("steps").hidden = !data.steps.length;
  byId("steps").append(...data.steps.map(stepCard));
}
