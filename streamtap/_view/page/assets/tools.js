// Nothing says which result is an error. But a tool that breaks starts to say the same thing over and
// over, so each tool's commonest kinds of result are listed, with their steps and their rewards.
const KINDS_OF_A_TOOL = 3;
const TOOLS = 50;
const WORDS_COMPARED = 12;

// Without numbers and ids, which differ between results of one kind.
const wordsOf = (text) => text.slice(0, 300).match(/[\p{L}\d_]+/gu)?.filter((word) => !/\d/.test(word)) ?? [null];

function commonest(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return [...groups.values()].sort((a, b) => b.length - a.length);
}

// Results are of one kind as far as their words agree. A word with few values, as in "ok: true" and
// "ok: false", divides them. One with many is where their own content begins.
function kindsOf(results, at = 0) {
  const branches = commonest(results, ({ words }) => words[at]);
  const inFew = branches.slice(0, KINDS_OF_A_TOOL).flat().length;
  const isContent = at > 0 && (inFew < 0.8 * results.length || branches[0].length < 2);
  if (isContent) return at > 1 ? [results] : []; // one word in common is chance
  return at === WORDS_COMPARED ? [results] : branches.flatMap((some) => kindsOf(some, at + 1));
}

// Each tool's results, and their kinds. A call that got one of a kind gains a tag for the search.
function sortResults({ rollouts, texts }) {
  const resultsOf = (rollout, call) =>
    call.prompt
      .filter(([role, name, rewritten]) => role === "tool" && name && !rewritten)
      .map(([, tool, , text]) => ({ rollout, call, tool, text: texts[text][0], words: wordsOf(texts[text][0]) }));
  const all = rollouts.flatMap((rollout) => rollout.calls.flatMap((call) => resultsOf(rollout, call)));
  return commonest(all, ({ tool }) => tool).slice(0, TOOLS).map((results) => {
    const common = kindsOf(results).filter((kind) => kind.length >= Math.max(2, results.length / 50));
    const kinds = common.sort((a, b) => b.length - a.length).slice(0, KINDS_OF_A_TOOL);
    const named = kinds.map((kind, at) => [`${results[0].tool}/${at + 1}`, kind]);
    for (const [name, kind] of named) for (const { call } of kind) call.tags.push(`result=${name}`);
    return { tool: results[0].tool, results, kinds: named };
  });
}

function toolTable({ tools, steps }, rewardName, select) {
  const places = new Map(steps.map((step, at) => [step, at]));
  const figures = (results) => {
    const rollouts = [...new Set(results.map(({ rollout }) => rollout))];
    const own = rollouts.map(({ step }) => step).filter((step) => places.has(step));
    own.sort((a, b) => places.get(a) - places.get(b));
    return [number(results.length), [...new Set([own[0], own.at(-1)])].join(" to "), meanReward(rollouts, rewardName) ?? ""];
  };
  const kindRow = ([name, results]) => {
    const example = results[0].text.slice(0, 200).trim() || "(empty)";
    return [button("button.example", example, () => select(asTerm("result", name))), ...figures(results)];
  };
  const rows = tools.flatMap(({ tool, results, kinds }) => [[button("button.name", tool, () => select(tool)), ...figures(results)], ...kinds.map(kindRow)]);
  return el(
    "div.chart.card.tools",
    el("h3", "Tools"),
    table(["Tool, and a result of each common kind", "Results", "Steps", `Mean ${rewardName ?? "reward"}`], rows),
    el("p.note", "Of the calls on this page. The reward is that of the episodes that got such a result."),
  );
}
