// Nothing says which result is an error. But a tool that breaks starts to say the same thing over and
// over, so each tool's commonest kinds of result are listed, with their steps and their rewards.
const KINDS_OF_A_TOOL = 3;
const TOOLS = 50;
const WORDS_COMPARED = 12;

// Without numbers and ids, which differ between results of one kind.
const wordsOf = (text) => (text.slice(0, 300).match(/[\p{L}\d_]+/gu) ?? []).filter((word) => !/\d/.test(word));

function toolResults({ rollouts, texts }) {
  return rollouts.flatMap((rollout) =>
    rollout.calls
      .flatMap((call) => call.prompt)
      .filter(([role, name, rewritten]) => role === "tool" && name && !rewritten)
      .map(([, tool, , text]) => ({ rollout, tool, text: texts[text][0], words: wordsOf(texts[text][0]) })),
  );
}

function commonest(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return [...groups].sort(([, a], [, b]) => b.length - a.length);
}

// Results are of one kind as far as their words agree. A word with few values, as in "ok: true" and
// "ok: false", divides them. One with many is where their own content begins.
function kindsOf(results, at = 0, telling = []) {
  const branches = commonest(results, ({ words }) => words[at]);
  const inFew = branches.slice(0, KINDS_OF_A_TOOL).flatMap(([, some]) => some).length;
  const isContent = at > 0 && (inFew < 0.8 * results.length || branches[0][1].length < 2);
  if (isContent || at === WORDS_COMPARED) return [{ results, telling }];
  return branches.flatMap(([word, some]) => kindsOf(some, at + 1, word && (!at || branches.length > 1) ? [...telling, word] : telling));
}

function toolTable(data, rewardName, select) {
  const results = toolResults(data);
  if (!results.length) return null;
  const places = new Map(data.steps.map((step, at) => [step, at]));
  const figures = (some) => {
    const rollouts = [...new Set(some.map(({ rollout }) => rollout))];
    const steps = rollouts.map(({ step }) => step).filter((step) => places.has(step));
    steps.sort((a, b) => places.get(a) - places.get(b));
    return [number(some.length), [...new Set([steps[0], steps.at(-1)])].join(" to "), meanReward(rollouts, rewardName) ?? ""];
  };
  const rows = commonest(results, ({ tool }) => tool).slice(0, TOOLS).flatMap(([tool, own]) => {
    const isCommon = ({ results, telling }) => telling.length && results.length >= Math.max(2, own.length / 50);
    const kinds = kindsOf(own).filter(isCommon).sort((a, b) => b.results.length - a.results.length);
    const kindRow = ({ results, telling }) => {
      const query = [tool, ...telling.map((word) => `"${word}"`)].join(" ");
      return [button("button.example", results[0].text.slice(0, 200), () => select(query)), ...figures(results)];
    };
    return [[button("button.name", tool, () => select(tool)), ...figures(own)], ...kinds.slice(0, KINDS_OF_A_TOOL).map(kindRow)];
  });
  return el(
    "div.chart.card.tools",
    el("h3", "Tools"),
    table(["Tool, and a result of each common kind", "Results", "Steps", `Mean ${rewardName ?? "reward"}`], rows),
    el("p.note", "Of the calls on this page. The reward is that of the episodes that got such a result."),
  );
}
