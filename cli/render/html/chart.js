// Memory across the step. Both curves are stretched so that their forward pass, backward pass and update line up.

const PLOT = { width: 760, height: 236, left: 56, right: 752, top: 20, bottom: 214 };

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

function showChart() {
  const { width, height, left, right, top, bottom } = PLOT;
  const phased = data.curves.every((curve) => curve.backward);
  const stops = data.curves.map((curve) => (phased ? [0, ...curve.backward, 1] : [0, 1]));
  const shared = stops[0].map((stop, index) => (stop + stops[1][index]) / 2);
  const most = Math.max(4, ...data.curves.flatMap((curve) => curve.bytes));
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const tick = unit * [1, 2, 5, 10].find((times) => most / (unit * times) <= 5);
  const x = (share) => left + share * (right - left);
  const y = (bytes) => bottom - (bytes / most) * (bottom - top);
  const label = (text, x, y, anchor, style = "") => svg("text", { x, y, "text-anchor": anchor, class: style }, text);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Memory across the step" });

  (phased ? ["forward", "backward", "update"] : ["the ops, in order"]).forEach((name, index) => {
    const [from, to] = [x(shared[index]), x(shared[index + 1])];
    if (index === 1) chart.append(svg("rect", { x: from, y: 0, width: to - from, height: bottom, class: "phase" }));
    if (to - from > 30) chart.append(label(name, (from + to) / 2, bottom + 16, "middle"));
  });
  for (let bytes = 0; bytes <= most; bytes += tick) {
    chart.append(svg("line", { x1: left, x2: right, y1: y(bytes), y2: y(bytes) }));
    chart.append(label(tickText(bytes), left - 8, y(bytes) + 4, "end"));
  }

  ["before", "after"].forEach((side, index) => {
    const { bytes, peak, rank } = data.curves[index];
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
      svg("circle", { cx: peakX, cy: peakY, r: 3, class: side }),
      label(peak, labelX + (index ? 4 : -4), peakY - 7, index ? "start" : "end", side),
    );
    const whose = index && rankCount() > 1 ? `, on rank ${rank}` : "";
    byId("chart-legend").append(el("span", `key ${side}`, side, whose));
  });
  byId("chart").append(chart);
}
