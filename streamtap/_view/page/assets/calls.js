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

// In characters. A real agent's instructions and tools would fill several screens before its task.
const FOLD_AFTER = 1600;
const FOLD_INSTRUCTIONS_AFTER = 300;

function highlighted(text, phrases) {
  const escaped = phrases.map((phrase) => phrase.replace(/[^\w\s]/g, "\\$&"));
  const parts = phrases.length ? text.split(new RegExp(`(${escaped.join("|")})`, "i")) : [text];
  return parts.map((part, at) => (at % 2 ? el("mark", part) : part));
}

// A long text shows its two ends. Its middle is a click away, unless it was left out of the page.
function textView(place, { texts, phrases }, longest = FOLD_AFTER) {
  const [head, missing, tail] = texts[place];
  const gap = missing && el("span.mark.skip", `${count(missing, "character")} left out`);
  const text = el("pre", highlighted(head, phrases), gap, highlighted(tail, phrases));
  const characters = [...(head + tail)];
  if (characters.length > longest && !text.querySelector("mark")) {
    const whole = [...text.childNodes];
    const label = `${count(characters.length - longest + missing, "more character")}: show`;
    const unfold = button("button.mark.skip", label, () => text.replaceChildren(...whole));
    const half = longest / 2;
    text.replaceChildren(characters.slice(0, half).join(""), unfold, characters.slice(-half).join(""));
  }
  return text;
}

function messageView([role, name, rewritten, text], reading) {
  if (role === "note") return el("p.rewrite", reading.texts[text][0]);
  const who = el("p.who", role, name && [" ", el("b", name)], rewritten && [" ", badge(["rewritten", "warn"])]);
  const isInstruction = ["system", "developer", "tools"].includes(role);
  return el("div.message", who, textView(text, reading, isInstruction ? FOLD_INSTRUCTIONS_AFTER : FOLD_AFTER));
}

function choiceView(choice, withTokens, reading) {
  const passage = ([name, text]) => el("div.passage", el("p.who", name === "text" ? "assistant" : name), textView(text, reading));
  return el(
    choice.training ? "div.choice" : "div.choice.trained",
    choice.title && el("h4", choice.title, trainingBadge(choice)),
    choice.passages.map(passage),
    withTokens && [choice.strips.map(strip), choice.facts.length > 0 && facts(choice.facts)],
  );
}

const trainingBadge = (choice) => badge(choice.training ?? ["trained", "good"]);

function turnView(call, withTokens, reading) {
  const { id, findings, detail } = call;
  const advice = ["Its tokens are left out to keep the page small. To see them, add ", el("code", `--call ${id}`), "."];
  return el(
    "div.detail",
    call.prompt.map((message) => messageView(message, reading)),
    withTokens && detail?.link && parting(detail.link),
    call.choices.map((choice) => choiceView(choice, withTokens, reading)),
    call.unlisted > 0 && el("p.note", `${count(call.unlisted, "choice")} not shown`),
    call.error && messageView(["error", "", false, ...call.error], reading),
    findings.map(([code, message, tone]) => el(`p.finding.${tone}`, el("code", code), message)),
    withTokens && (detail ? facts(detail.facts) : el("p.note", advice)),
  );
}

function graph({ begins, forks, continued, tone }) {
  return el(
    "span.graph",
    !begins && el(forks ? "span.up.forks" : "span.up"),
    continued && el("span.down"),
    el(`span.node.${tone}`),
  );
}

function training({ choices }) {
  const marks = new Map(choices.map((choice) => [choice.training?.[0], trainingBadge(choice)]));
  return marks.size ? [...marks.values()] : badge(["not trained", "warn"]);
}

// A call's tokens are drawn only when its line is pressed, which keeps a large page quick.
function callView(call, reading) {
  const parts = [
    el("code", call.short),
    el("span.note", `turn ${call.turn}`),
    call.speaker && el("b.speaker", call.speaker),
    badge(call.link),
    call.cause && el("span.note", call.cause),
    call.verdicts.map(badge),
    el("span.training", training(call)),
    el("span.note.size", call.size),
  ];
  const line = button("button.line", parts, () => draw(line.ariaExpanded !== "true"));
  const node = el("div.row.call", graph(call), line, el("div"));
  const draw = (withTokens) => {
    line.ariaExpanded = withTokens;
    node.lastChild.replaceWith(turnView(call, withTokens, reading));
  };
  draw(reading.withTokens.has(call));
  return withVariables(node, { lane: call.lane });
}

function rowsOf(rollout, calls, reading, showAll) {
  const advice = [" not on this page. To see them, pass ", el("code", `--rollout ${rollout.id}`), "."];
  const elision = (hidden, lane) => {
    const text = count(hidden, "call");
    const content = calls.length < rollout.calls.length ? button("button.name", `${text} not shown: show`, showAll) : [text, advice];
    return withVariables(el("div.row.elided.note", el("span.graph"), content), { lane });
  };
  const rows = [];
  let next = 0;
  for (const call of calls) {
    if (call.row > next) rows.push(elision(call.row - next, call.lane - call.forks));
    rows.push(callView(call, reading));
    next = call.row + 1;
  }
  if (next < rollout.size) rows.push(elision(rollout.size - next, 0));
  return rollout.size ? rows : [el("p.elided.note", "It made no calls.")];
}

// The last thing that the user said before the first turn.
function taskOf({ calls }, { texts }) {
  const opening = calls.find((call) => call.begins && !call.speaker);
  const task = opening?.prompt.findLast(([role]) => role === "user");
  return task && el("bdi.preview", texts[task.at(-1)][0].slice(0, 200));
}

// Its calls are drawn when it is first opened.
function rolloutView(rollout, calls, open, reading) {
  const heading = el(
    "summary.heading",
    el("h3", rollout.name),
    el("span.note", count(rollout.size, "call")),
    rollout.badges.map(badge),
    facts(rollout.facts),
    taskOf(rollout, reading),
  );
  const node = el("details.rollout.card", heading);
  const draw = (shown) => {
    while (node.lastChild !== heading) node.lastChild.remove();
    node.append(el("div.rows", rowsOf(rollout, shown, reading, () => draw(rollout.calls))));
  };
  const drawOnce = () => node.open && node.lastChild === heading && draw(calls);
  node.addEventListener("toggle", drawOnce);
  node.open = open;
  drawOnce();
  return node;
}
