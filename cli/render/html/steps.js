// A card for each pass. Its name and its reasons filter the ops.

const NO_REASON = "no reason given";
const causes = [];

// Gives the function that builds the button, since a long list of reasons is built only as it is read.
function causeButton(pass, reason, fits, ...children) {
  const cause = { pass, reason, fits, title: reason ? `${pass}: ${reason}` : pass };
  const isPicked = () => view.pass === pass && view.reason === reason;
  const toggle = () => {
    filterOps(isPicked() ? { pass: "", reason: "" } : { pass, reason });
    if (view.pass) goToOps();
  };
  causes.push(cause);
  return () => {
    cause.node = titled(button(`cause ${reason ? "reason" : "pass"}`, toggle, ...children), `Show only ${cause.title}`);
    press(cause.node, isPicked());
    return cause.node;
  };
}

function stepCard({ pass, place, options, counts, reasons }) {
  const name = pass ?? data.unexplained;
  const fits = (row) =>
    pass === null ? row.unexplained : row.maker === pass || row.why?.some((at) => data.origins[at].pass === pass);
  const reason = ({ text, count, origins }) => {
    const own = new Set(origins);
    const gives = (row) => row.why?.some((at) => own.has(at));
    return causeButton(name, text || NO_REASON, gives, el("b", "", number(count)), el("span", "", text));
  };
  const pills = Object.entries(counts).map(([program, kinds]) => {
    const pill = (kind) => kinds[kind] && el("span", `pill ${kind}`, `${number(kinds[kind])} ${kind}`);
    return el("div", "pills", el("span", "faint", program), ...KINDS.map(pill));
  });
  const none = data.filter ? `no change fits ${data.filter}` : "no op differs";
  const heading = [place && el("i", "", String(place)), el("b", "", name), el("code", "faint", options.join("; "))];
  const card = el(
    "section",
    `card step ${hue(pass)}`,
    causeButton(name, "", fits, ...heading)(),
    ...(pills.length ? pills : [el("div", "pills faint", none)]),
    el("div", "reasons", ...lazily(reasons.map(reason), (build) => build(), 50)),
  );
  card.lastChild.tabIndex = -1; // or the browser stops at it, since it scrolls
  return oneTabStop(card);
}

function showSteps() {
  byId("steps").hidden = !data.steps.length;
  byId("steps").append(...data.steps.map(stepCard));
}
