function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const rewardOf = (rollout, name) => rollout.rewards.find(([own]) => own === name)?.[1];

function meanReward(rollouts, name) {
  const finished = rollouts.filter(({ tags }) => tags.includes("finished"));
  const rewards = finished.map((rollout) => rewardOf(rollout, name)).filter((reward) => reward !== undefined);
  return rewards.length ? number(rewards.reduce((sum, reward) => sum + reward) / rewards.length) : null;
}

// In percentages, so that the curve fills any width while its dots stay round.
function rewardCurve({ title, note, points }, choose) {
  const ascending = points.map(([, mean]) => mean).sort((a, b) => a - b);
  const [low, high] = [ascending[0], ascending.at(-1)];
  const x = (at) => `${points.length > 1 ? (100 * at) / (points.length - 1) : 50}%`;
  const y = (at) => `${high - low ? (100 * (high - points[at][1])) / (high - low) : 50}%`;
  const lines = points.slice(1).map((_, at) => svg("line", { x1: x(at), y1: y(at), x2: x(at + 1), y2: y(at + 1) }));
  const hint = "Choose a point to list its episodes.";
  const readout = el("p.readout", hint);
  const dots = points.map(([step, mean, episodes], at) => {
    const dot = withVariables(button("button.dot", "", () => choose(step)), { x: x(at), y: y(at) });
    dot.ariaLabel = `${step}: ${mean} over ${count(episodes, "episode")}`;
    dot.tabIndex = at ? -1 : 0;
    for (const event of ["focus", "mouseenter"]) dot.addEventListener(event, () => readout.replaceChildren(dot.ariaLabel));
    return dot;
  });
  const area = withVariables(el("div.area", svg("svg", { "aria-hidden": true }, ...lines), dots), { points: points.length });
  area.addEventListener("keydown", (event) => stepFocus(event, dots));
  const ends = [...new Set([points[0], points.at(-1)])];
  return el(
    "div.chart.card.curve",
    el("h3", title),
    el("div.plot", el("div.scale.note", [...new Set([high, low])].map((end) => el("span", end))), area),
    el("div.axis", ends.map(([step, mean]) => el("span", `${step}: ${mean}`))),
    readout,
    el("p.note", note),
  );
}

function table(headings, rows) {
  const row = (tag) => (cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("div.scroller", el("table", row("th")(headings), rows.map(row("td"))));
}

function groupTable({ rows, count: total }, select) {
  const cells = ([name, ...figures]) => [button("button.name", name, () => select(asTerm("group", name))), ...figures];
  const note = total > rows.length ? `The last ${number(rows.length)} of ${count(total, "group")}` : count(total, "group");
  return el("div.chart.card.groups", el("h3", "Groups"), table(["Group", "Episodes", "Mean reward", "Range"], rows.map(cells)), el("p.note", note));
}

// `select(query, reward)` lists what matches, with the lowest of that reward first.
function drawEpisodes(data, rewardName, select) {
  const hasEvaluations = data.curves.some(({ train }) => !train);
  const curve = (it) => {
    const kind = hasEvaluations ? ` train=${it.train}` : "";
    return rewardCurve(it, (step) => select(asTerm("step", step) + kind, it.reward));
  };
  const cards = [...data.curves.map(curve), data.groups && groupTable(data.groups, select), data.tools.length > 0 && toolTable(data, rewardName, select)];
  byId("episodes").append(...cards.filter(Boolean));
}
