// Columns that wrap, so that a narrow screen still shows where the two sides differ.
function parting({ headline, explanation, pairs }) {
  const cell = (token, same) => {
    if (!token) return el("span.cell.note", "none");
    const [position, id, text] = token;
    const node = el(same ? "span.cell" : "span.cell.differs", text === null ? String(id) : [spaced(text), el("small", String(id))]);
    node.title = `position ${position}`;
    return node;
  };
  const column = ([parent, prompt, same]) => el("div.pair", cell(parent, same), cell(prompt, same));
  const names = el("div.pair.names", el("span.note", "Parent"), el("span.note", "This prompt"));
  const sides = pairs.length > 0 && el("div.sides", names, pairs.map(column));
  return el("div.parting.warn", el("p", el("b", headline), explanation), sides);
}

const FOLD_AFTER = 1600; // characters

// A long text shows its two ends. Its middle is a click away, unless it was left out of the page.
function passage([name, head, missing, tail]) {
  const text = el("pre", head, missing && el("span.mark.skip", `${count(missing, "character")} left out`), tail);
  const characters = [...(head + tail)];
  if (characters.length > FOLD_AFTER) {
    const whole = [...text.childNodes];
    const unfold = el("button.mark.skip", `${count(characters.length - FOLD_AFTER + missing, "more character")}: show`);
    unfold.addEventListener("click", () => text.replaceChildren(...whole));
    const half = FOLD_AFTER / 2;
    text.replaceChildren(characters.slice(0, half).join(""), unfold, characters.slice(-half).join(""));
  }
  return el("div.passage", el("p.note", name), text);
}

function choiceView(choice) {
  return el(
    "div.choice",
    choice.title && el("h4", choice.title, choice.badges.map(badge)),
    choice.passages.map(passage),
    choice.strips.map(strip),
    choice.facts.length > 0 && facts(choice.facts),
  );
}

function detailView({ id, findings, detail }) {
  const advice = ["Its tokens are left out to keep the page small. To see them, add ", el("code", `--call ${id}`), "."];
  return el(
    "div.detail",
    findings.map(([code, message, tone]) => el(`p.finding.${tone}`, el("code", code), message)),
    detail ? [detail.link && parting(detail.link), detail.choices.map(choiceView), facts(detail.facts)] : el("p.note", advice),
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
      el("span.preview", call.trouble && el("b", call.trouble), el("bdi", call.preview)),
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
    rollout.badges.map(badge),
    facts(rollout.facts),
  );
  const lanes = Math.max(...calls.map((call) => call.lane), 1);
  return withVariables(el("article.rollout.card", heading, rows), { lanes });
}
