// A word that is a name on this page (a status, a tool, a finding, `label=value`) finds only what has
// that name. Any other word, and anything in quotes, is looked for in the text.
const plain = (text) => text.toLowerCase().replaceAll('"', "");
const asTerm = (name, value) => (/\s/.test(name + value) ? `${name}="${value.replaceAll('"', "")}"` : `${name}=${value}`);

function searcher({ rollouts, texts }) {
  const everything = rollouts.flatMap((rollout) => [rollout, ...rollout.calls]);
  const tagsOf = new Map(everything.map((it) => [it, it.tags.map(plain)]));
  const names = new Set([...tagsOf.values()].flat());
  const labelOf = (term) => term.slice(0, term.indexOf("=") + 1);
  const labels = new Set([...names].map(labelOf).filter(Boolean));
  const words = texts.map(([head, , tail]) => plain(`${head} ${tail}`));
  const textsOf = ({ prompt = [], choices = [], error }) => [
    ...prompt.map((message) => message.at(-1)),
    ...choices.flatMap(({ passages }) => passages.map(([, text]) => text)),
    ...(error ?? []),
  ];

  function test(typed) {
    const term = plain(typed);
    if (!typed.startsWith('"') && (names.has(term) || labels.has(labelOf(term)))) {
      return { has: (it) => tagsOf.get(it).includes(term), name: !labelOf(term) && typed };
    }
    const found = words.map((text) => text.includes(term));
    const inNames = (it) => plain(it.id).includes(term) || tagsOf.get(it).some((tag) => tag.slice(tag.indexOf("=") + 1).includes(term));
    return { has: (it) => textsOf(it).some((text) => found[text]) || inNames(it), phrase: term };
  }

  // Each rollout that matches, with its calls that do. `narrowed` says that calls had to be picked.
  return (query, troubledOnly) => {
    const tests = (query.match(/(?:[^\s"]|"[^"]*"?)+/g) ?? []).filter(plain).map(test);
    const matches = rollouts.flatMap((rollout) => {
      const open = tests.filter(({ has }) => !has(rollout)).map(({ has }) => has);
      if (troubledOnly && !rollout.troubled) return [];
      if (troubledOnly && rollout.calls.some((call) => call.troubled)) open.push((call) => call.troubled);
      const calls = rollout.calls.filter((call) => open.every((has) => has(call)));
      return calls.length || !open.length ? [{ rollout, calls, narrowed: open.length > 0 }] : [];
    });
    const all = (key) => tests.map((it) => it[key]).filter(Boolean);
    return { matches, names: all("name"), phrases: all("phrase") };
  };
}
