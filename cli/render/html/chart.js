// Memory across the step. Both curves are stretched so that their forward pass, backward pass and update line up.

const PLOT = { height: 236, left: 56, top: 24, bottom: 214 };

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function tickText(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${bytes / 1000 ** power} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

// It is drawn at its true size, so that its labels do not shrink with the window.
function showChart() {
  const box = byId("chart");
  let width = null;
  const draw = () => {
    if (width === box.clientWidth) return;
    width = box.clientWidth;
    box.replaceChildren(chartNode(width));
  };
  draw();
  addEventListener("resize", draw);
  addEventListener("load", draw); // the page may have gained a scroll bar
  ["before", "after"].forEach((side, index) => {
    const whose = index && rankCount() > 1 ? `, on rank ${data.curves[index].rank}` : "";
    byId("chart-legend").append(el("span", `key ${side}`, side, whose));
  });
}

// The dot and its label name the op when they are pointed at, and lead to it.
function peakMarker(side, ...shapes) {
  const peak = data.peaks.find((each) => each.side === side);
  if (!peak) return svg("g", {}, ...shapes);
  const title = `The "${side}" curve peaks at ${peak.type}${rankCount() > 1 && side === "after" ? `, on rank ${peak.rank}` : ""}`;
  const marker = svg("g", { class: `marker ${side}`, role: "button", tabindex: 0, "aria-label": title }, ...shapes);
  const tip = el("div", "tip", el("b", "", title), el("code", "", peak.text), el("span", "faint", "Click to go to the op"));
  const show = () => {
    const isHigh = marker.getBBox().y < PLOT.height / 2;
    tip.style[isHigh ? "top" : "bottom"] = `${isHigh ? marker.getBBox().y + 44 : PLOT.height - marker.getBBox().y + 4}px`;
    byId("chart").append(tip);
  };
  for (const event of ["pointerenter", "focus"]) marker.addEventListener(event, show);
  for (const event of ["pointerleave", "blur"]) marker.addEventListener(event, () => tip.remove());
  marker.addEventListener("click", () => goToPeak(side));
  marker.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    goToPeak(side);
  });
  return marker;
}

function chartNode(width) {
  const { height, left, top, bottom } = PLOT;
  const right = width - 8;
  const phased = data.curves.every((curve) => curve.backward);
  const stops = data.curves.map((curve) => (phased ? [0, ...curve.backward, 1] : [0, 1]));
  const shared = stops[0].map((stop, index) => (stop + stops[1][index]) / 2);
  const most = Math.max(4, ...data.curves.flatMap((curve) => curve.bytes));
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const tick = unit * [1, 2, 5, 10].find((times) => most / (unit * times) <= 5);
  const x = (share) => left + share * (right - left);
  const y = (bytes) => bottom - (bytes / most) * (bottom - top);
  const label = (text, x, y, anchor, style = "") => svg("text", { x, y, "text-anchor": anchor, class: style }, text);
  const chart = svg("svg", { height, role: "group", "aria-label": "Memory across the step" });

  (phased ? ["forward", "backward", "update"] : ["the ops, in order"]).forEach((name, index) => {
    const [from, to] = [x(shared[index]), x(shared[index + 1])];
    if (index === 1) chart.append(svg("rect", { x: from, y: 0, width: to - from, height: bottom, class: "phase" }));
    if (to - from > 6 * name.length) chart.append(label(name, (from + to) / 2, bottom + 16, "middle"));
  });
  for (let bytes = 0; bytes <= most; bytes += tick) {
    chart.append(svg("line", { x1: left, x2: right, y1: y(bytes), y2: y(bytes) }));
    chart.append(label(tickText(bytes), left - 8, y(bytes) + 4, "end"));
  }

  const markers = ["before", "after"].map((side, index) => {
    const { bytes, peak } = data.curves[index];
    const own = stops[index];
    const place = (point) => {
      const share = point / bytes.length;
      const phase = Math.max(own.findIndex((stop) => stop >= share) - 1, 0);
      const within = (share - own[phase]) / (own[phase + 1] - own[phase] || 1);
      return x(shared[phase] + within * (shared[phase + 1] - shared[phase]));
    };
    const line = bytes.map((size, point) => `${place(point)},${y(size)} ${place(point + 1)},${y(size)}`).join(" ");
    const highest = bytes.indexOf(Math.max(...bytes));
    const [peakX, peakY] = [place(highest + 0.5), y(bytes[highest])];
    const labelX = Math.min(Math.max(peakX, left + 70), right - 70);
    chart.append(
      svg("polygon", { points: `${left},${bottom} ${line} ${place(bytes.length)},${bottom}`, class: side }),
      svg("polyline", { points: line, class: side }),
    );
    return peakMarker(
      side,
      svg("circle", { cx: peakX, cy: peakY, r: 12, class: "reach" }),
      svg("circle", { cx: peakX, cy: peakY, r: 4, class: side }),
      label(peak, labelX + (index ? 4 : -4), peakY - 9, index ? "start" : "end", side),
    );
  });
  chart.append(...markers);
  return chart;
}
