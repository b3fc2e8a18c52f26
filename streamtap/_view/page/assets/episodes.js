function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// In percentages, so that the curve fills any width while its dots stay round.
function rewardCurve({ note, points }) {
  const means = points.map(([, mean]) => mean);
  const low = Math.min(...means, 0);
  const high = Math.max(...means, 0) || (low ? 0 : 1);
  const x = (at) => `${points.length > 1 ? (100 * at) / (points.length - 1) : 50}%`;
  const y = (at) => `${(100 * (high - means[at])) / (high - low)}%`;
  const lines = points.slice(1).map((_, at) => svg("line", { x1: x(at), y1: y(at), x2: x(at + 1), y2: y(at + 1) }));
  const dot = ([step, mean, episodes], at) =>
    svg("circle", { cx: x(at), cy: y(at), r: points.length > 80 ? 2 : 3.5 }, svg("title", {}, `${step}: ${mean} over ${count(episodes, "episode")}`));
  const ends = [...new Set([points[0], points.at(-1)])];
  return el(
    "div.chart.card.curve",
    el("h3", "Reward by step"),
    el("div.plot", el("div.scale.note", el("span", String(high)), el("span", String(low))), svg("svg", { role: "img" }, ...lines, ...points.map(dot))),
    el("div.axis", ends.map(([step, mean]) => el("span", `${step}: ${mean}`))),
    el("p.note", note),
  );
}

function groupTable({ rows, count: total }) {
  const row = (tag) => (cells) => el("tr", cells.map((cell) => el(tag, cell)));
  const table = el("table", row("th")(["Group", "Episodes", "Mean reward", "Range"]), rows.map(row("td")));
  const note = total > rows.length ? `The last ${number(rows.length)} of ${count(total, "group")}` : count(total, "group");
  return el("div.chart.card.groups", el("h3", "Groups"), el("div.scroller", table), el("p.note", note));
}

function drawEpisodes(curve, groups) {
  byId("episodes").append(...[curve && rewardCurve(curve), groups && groupTable(groups)].filter(Boolean));
}
