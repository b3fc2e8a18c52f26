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

function button(spec, content, press) {
  const node = el(spec, content);
  node.type = "button";
  node.addEventListener("click", press);
  return node;
}

// A row of things has one tab stop, and the arrow keys move it. `right` is -1 in right-to-left text.
function stepFocus(event, nodes, right = 1) {
  const at = nodes.indexOf(event.target);
  const next = nodes[{ ArrowLeft: at - right, ArrowRight: at + right, Home: 0, End: nodes.length - 1 }[event.key]];
  if (!next || event.altKey || event.metaKey) return;
  event.preventDefault();
  event.target.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
}

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en-US");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const badge = ([word, tone]) => el(`span.badge.${tone}`, word);
const term = ([name, value]) => el("div", el("dt", name), el("dd", value));
const facts = (pairs) => el("dl.facts", pairs.map(term));
const track = (share) => el("span.track", withVariables(el("span.fill"), { share: `${share * 100}%` }));
