function parting({ headline, explanation, pairs }) {
  const cell = (token, same) => {
    if (!token) return el("td");
    const [position, id, text] = token;
    const node = el(same ? "td" : "td.differs", text === null ? String(id) : [spaced(text), el("small", String(id))]);
    node.title = `position ${position}`;
    return node;
  };
  const side = (name, at) => el("tr", el("th", name), pairs.map((pair) => cell(pair[at], pair[2])));
  const table = pairs.length > 0 && el("div.sides", el("table", side("Parent", 0), side("This prompt", 1)));
  return el("div.parting.warn", el("p", el("b", headline), explanation), table);
}

function choiceView(choice) {
  return el(
    "div.choice",
    choice.title && el("h4", choice.title, badge(choice.verdict)),
    choice.strips.map(strip),
    choice.passages.map(([name, text]) => el("div.passage", el("p.note", name), el("pre", text))),
    choice.facts.length > 0 && facts(choice.facts),
  );
}

function detailView({ id, detail }) {
  if (!detail) {
    const advice = ["Left out to keep the page small. To see it, add ", el("code", `--call ${id}`), "."];
    return el("div.detail", el("p.note", advice));
  }
  return el(
    "div.detail",
    detail.link && parting(detail.link),
    detail.choices.map(choiceView),
    detail.findings.map(([code, message, tone]) => el(`p.finding.${tone}`, el("code", code), message)),
    facts(detail.facts),
  );
}

function graph({ turn, forks, continued, tone }) {
  return el(
    "span.graph",
    turn > 1 && el(forks ? "span.up.forks" : "span.up"),
    continued && el("span.down"),
    el(`span.node.${tone}`),
  );
}

// A call's tokens are drawn when it is first opened, which keeps a large page quick.
function callView(call, open) {
  const node = el(
    "details",
    el(
      "summary",
      el("code", call.short),
      el("span.note", `turn ${call.turn}`),
      el("span.link", badge(call.link)),
      el("span.verdicts", call.verdicts.map(badge)),
      el("span.note.size", call.size),
      el("span.preview", call.trouble && el("b", call.trouble), call.preview),
    ),
  );
  const draw = () => node.open && node.children.length === 1 && node.append(detailView(call));
  node.addEventListener("toggle", draw);
  node.open = open;
  draw();
  return withVariables(el("div.row.call", graph(call), node), { lane: call.lane });
}

function elision(calls, lane) {
  const node = el("div.row.elided.note", el("span.graph"), `${count(calls, "call")} not shown`);
  return withVariables(node, { lane });
}

function rolloutView(rollout, calls, shouldOpen) {
  const rows = [];
  let next = 0;
  for (const call of calls) {
    if (call.row > next) rows.push(elision(call.row - next, call.lane - call.forks));
    rows.push(callView(call, shouldOpen(call)));
    next = call.row + 1;
  }
  if (next < rollout.size) rows.push(elision(rollout.size - next, 0));
  const heading = el(
    "div.heading",
    el("h3", rollout.name),
    el("span.note", count(rollout.size, "call")),
    !rollout.complete && badge(["incomplete", "bad"]),
  );
  const lanes = Math.max(...calls.map((call) => call.lane), 1);
  return withVariables(el("article.rollout.card", heading, rows), { lanes });
}
