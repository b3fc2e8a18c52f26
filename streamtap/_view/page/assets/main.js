const ROWS_AT_A_TIME = 300;
const OPEN_ALL_UP_TO = 40; // calls; on a longer page, only this many troubled ones start with their tokens
const OPEN_TOKENS = 12000;

const data = JSON.parse(byId("data").textContent);
data.tools = sortResults(data);
const search = searcher(data);
const givenRewards = data.rollouts.flatMap(({ rewards }) => rewards.map(([name]) => name));
const rewardNames = [...new Set([...data.curves.map(({ reward }) => reward), ...givenRewards])];
let waiting = [];
let reading = {};

function callsToOpen(calls) {
  const troubled = calls.filter((call) => call.troubled);
  // Where there is a conversation to read, tokens would only be in its way.
  const showAll = calls.length <= OPEN_ALL_UP_TO && !calls.some((call) => call.prompt.length);
  const open = new Set();
  let tokens = 0;
  for (const call of showAll ? [...troubled, ...calls] : troubled) {
    if (open.size >= OPEN_ALL_UP_TO || tokens >= OPEN_TOKENS) break;
    if (open.has(call) || !call.detail) continue;
    open.add(call);
    for (const choice of call.choices) for (const { items } of choice.strips) tokens += items.length;
  }
  return open;
}

function drawMore() {
  for (let rows = 0; rows < ROWS_AT_A_TIME && waiting.length; ) {
    const { rollout, calls, narrowed } = waiting.shift();
    const open = reading.openAll || narrowed;
    byId("rollouts").append(rolloutView(rollout, calls, open, reading));
    rows += 1 + (open ? 3 * calls.length : 0);
  }
  byId("more").hidden = !waiting.length;
  byId("more").textContent = `Show more (${count(waiting.length, "rollout")} to go)`;
}

// The order is "low NAME" or "high NAME". Rollouts with no such reward go last.
function sortByReward(matches, order) {
  const [, direction, name] = order.match(/^(low|high) (.*)/s) ?? [];
  const key = ({ rollout }) => (direction === "low" ? 1 : -1) * rewardOf(rollout, name);
  if (direction) matches.sort((a, b) => isNaN(key(a)) - isNaN(key(b)) || key(a) - key(b) || 0);
}

function account(matches, names) {
  const unlisted = data.calls - data.rollouts.reduce((sum, { calls }) => sum + calls.length, 0);
  const mean = meanReward(matches.map(({ rollout }) => rollout), rewardNames[0]);
  const found = count(matches.length, "rollout") + (mean === null ? "" : `, mean ${rewardNames[0]} ${mean}`);
  return [
    matches.length ? `${found}.` : "Nothing matches.",
    unlisted > 0 && `The page does not list ${count(unlisted, "call")}: see the notice above.`,
    names.length > 0 && `${names[0]} is a name on this page. For the word in any text, search for "${names[0]}".`,
  ].filter(Boolean).join(" ");
}

function drawRollouts() {
  const { matches, names, phrases } = search(byId("search").value, byId("troubled").checked);
  sortByReward(matches, byId("order").value);
  const calls = matches.flatMap((match) => match.calls);
  const openAll = matches.length === 1 || calls.length <= OPEN_ALL_UP_TO;
  reading = { texts: data.texts, phrases, openAll, withTokens: callsToOpen(calls) };
  waiting = [...matches];
  byId("account").textContent = account(matches, names);
  byId("rollouts").replaceChildren();
  drawMore();
}

// The filter lives in the address, so that Back, a reload and a copied link all bring it back.
function applyAddress() {
  const saved = new URLSearchParams(location.hash.slice(1));
  byId("search").value = saved.get("search") ?? "";
  byId("troubled").checked = saved.has("troubled");
  byId("order").value = saved.get("order") ?? "";
  drawRollouts();
}

function applyFilter() {
  const saved = new URLSearchParams();
  if (byId("search").value) saved.set("search", byId("search").value);
  if (byId("troubled").checked) saved.set("troubled", "only");
  if (byId("order").value) saved.set("order", byId("order").value);
  drawRollouts();
  history.replaceState(null, "", `#${saved}`);
}

function select(query, reward = rewardNames[0]) {
  byId("search").value = query;
  byId("troubled").checked = false;
  byId("order").value = reward === undefined ? "" : `low ${reward}`;
  applyFilter();
  document.querySelector(".toolbar").scrollIntoView();
}

byId("scope").append(data.scope);
byId("scope").hidden = !data.scope;
drawSummary(data.summary);
drawEpisodes(data, rewardNames[0], select);
byId("notices").append(...data.notices.map((notice) => el("p.notice", notice)));
byId("legend").append(...data.shades.map((label, shade) => el(`span.shade-${shade}`, label)));
for (const name of rewardNames) byId("order").append(new Option(`Lowest ${name} first`, `low ${name}`), new Option(`Highest ${name} first`, `high ${name}`));
byId("order").hidden = !rewardNames.length;
applyAddress();
watchTokens();
addEventListener("hashchange", applyAddress);
byId("search").addEventListener("input", applyFilter);
byId("troubled").addEventListener("change", applyFilter);
byId("order").addEventListener("change", applyFilter);
byId("more").addEventListener("click", drawMore);
