"use strict";

// The only way that content enters the page. A string child becomes a text node, never markup.
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}

function withVariables(node, variables) {
  for (const [name, value] of Object.entries(variables)) node.style.setProperty(`--${name}`, value);
  return node;
}

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en-US");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const badge = ([word, tone]) => el(`span.badge.${tone}`, word);
const term = ([name, value]) => el("div", el("dt", name), el("dd", value));
const facts = (pairs) => el("dl.facts", pairs.map(term));
const track = (share) => el("span.track", withVariables(el("span.fill"), { share: `${share * 100}%` }));
