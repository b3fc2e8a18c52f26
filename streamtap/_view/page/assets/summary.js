function barChart(bars) {
  const total = bars.reduce((sum, [, value]) => sum + value, 0);
  const row = ([label, value, tone]) =>
    el(`li.${tone}`, el("span", label), el("b", number(value)), track(value / total));
  return el("ul.bars", bars.map(row));
}

function histogram({ bins, axis }) {
  const most = Math.max(...bins.map(([, value]) => value));
  const column = ([label, value]) => {
    const share = value && Math.max(value / most, 0.03); // one slow call among thousands still shows
    const node = withVariables(el("span"), { share: `${share * 100}%` });
    node.title = `${label}: ${count(value, "call")}`;
    return node;
  };
  return [el("div.columns", bins.map(column)), el("div.axis", axis.map((end) => el("span", end)))];
}

function chart({ title, bars, spread, note }) {
  return el(
    "div.chart.card",
    el("h3", title),
    bars.length > 0 && barChart(bars),
    spread && histogram(spread),
    el("p.note", note),
  );
}

function drawSummary({ figures, charts, tallies, warnings }) {
  const tally = ([title, counts]) =>
    el("span", `${title}: `, counts.map(([name, value], at) => [at && ", ", `${name} `, el("b", number(value))]));
  byId("figures").append(...figures.map(term));
  byId("charts").append(...charts.map(chart), el("p.tally.note", tallies.map(tally)));
  const warning = ([code, times, remedy]) => el("p.finding.warn", el("code", `${code} (${number(times)})`), remedy);
  byId("warnings").append(...warnings.map(warning));
}
