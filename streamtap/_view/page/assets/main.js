const ROWS_AT_A_TIME = 300;
const OPEN_ALL_UP_TO = 40; // calls; on a longer page, only this many troubled ones start open
const OPEN_TOKENS = 12000;

const data = JSON.parse(byId("data").textContent);
let waiting = [];

function matching() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const troubledOnly = byId("troubled").checked;
  const wanted = (call) => {
    const text = [call.id, call.keywords, call.link[0], call.trouble, call.preview, ...call.verdicts.map(([word]) => word)]
      .join(" ")
      .toLowerCase();
    return (call.troubled || !troubledOnly) && words.every((word) => text.includes(word));
  };
  return data.rollouts.map((rollout) => [rollout, rollout.calls.filter(wanted)]).filter(([, calls]) => calls.length);
}

function callsToOpen(calls) {
  const troubled = calls.filter((call) => call.troubled);
  const candidates = calls.length <= OPEN_ALL_UP_TO ? [...troubled, ...calls] : troubled;
  const open = new Set();
  let tokens = 0;
  for (const call of candidates) {
    if (open.size >= OPEN_ALL_UP_TO || tokens >= OPEN_TOKENS) break;
    if (open.has(call) || !call.detail) continue;
    open.add(call);
    for (const choice of call.detail.choices) for (const { items } of choice.strips) tokens += items.length;
  }
  return open;
}

function drawMore(open = new Set()) {
  for (let rows = 0; rows < ROWS_AT_A_TIME && waiting.length; ) {
    const [rollout, calls] = waiting.shift();
    byId("rollouts").append(rolloutView(rollout, calls, (call) => open.has(call)));
    rows += calls.length;
  }
  byId("more").hidden = !waiting.length;
  byId("more").textContent = `Show more (${count(waiting.length, "rollout")} to go)`;
}

function drawRollouts() {
  waiting = matching();
  byId("rollouts").replaceChildren(waiting.length ? "" : el("p.note", "No call matches."));
  drawMore(callsToOpen(waiting.flatMap(([, calls]) => calls)));
}

drawSummary(data.summary);
byId("notices").append(...data.notices.map((notice) => el("p.notice", notice)));
byId("legend").append(...data.shades.map((label, shade) => el(`span.shade-${shade}`, label)));
drawRollouts();
watchTokens();
byId("search").addEventListener("input", drawRollouts);
byId("troubled").addEventListener("change", drawRollouts);
byId("more").addEventListener("click", () => drawMore());
