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

function nothingMatches() {
  const unlisted = data.calls - data.rollouts.reduce((sum, { calls }) => sum + calls.length, 0);
  return unlisted ? `No call on this page matches. It does not list ${count(unlisted, "call")}: see the notice above.` : "No call matches.";
}

function drawRollouts() {
  waiting = matching();
  byId("rollouts").replaceChildren(waiting.length ? "" : el("p.note", nothingMatches()));
  drawMore(callsToOpen(waiting.flatMap(([, calls]) => calls)));
}

// The filter lives in the address, so that Back, a reload and a copied link all bring it back.
function applyAddress() {
  const saved = new URLSearchParams(location.hash.slice(1));
  byId("search").value = saved.get("search") ?? "";
  byId("troubled").checked = saved.has("troubled");
  drawRollouts();
}

function applyFilter() {
  const saved = new URLSearchParams();
  if (byId("search").value) saved.set("search", byId("search").value);
  if (byId("troubled").checked) saved.set("troubled", "only");
  drawRollouts();
  history.replaceState(null, "", `#${saved}`);
}

byId("scope").append(data.scope);
byId("scope").hidden = !data.scope;
drawSummary(data.summary);
drawEpisodes(data.curve, data.groups);
byId("notices").append(...data.notices.map((notice) => el("p.notice", notice)));
byId("legend").append(...data.shades.map((label, shade) => el(`span.shade-${shade}`, label)));
applyAddress();
watchTokens();
addEventListener("hashchange", applyAddress);
byId("search").addEventListener("input", applyFilter);
byId("troubled").addEventListener("change", applyFilter);
byId("more").addEventListener("click", () => drawMore());
