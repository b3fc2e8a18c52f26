const tokenOf = new WeakMap();
const spelled = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");
const spaced = (text) => spelled(text).replaceAll(" ", "␣") || "∅";
const percent = (logprob) => `${Number((Math.exp(logprob) * 100).toPrecision(3))}%`;

function tokenNode(token) {
  const [, id, text, , shade] = token;
  const node = el(`span.token.${shade === null ? "unshaded" : `shade-${shade}`}`);
  node.textContent = text === null ? String(id ?? "?") : spelled(text);
  node.classList.toggle("bare", text === null);
  node.tabIndex = -1;
  tokenOf.set(node, token);
  return [node, text?.endsWith("\n") && el("br")];
}

function strip({ items, note }) {
  const item = (it) => (Array.isArray(it) ? tokenNode(it) : el(`span.mark.${it.kind}`, it.label));
  const node = el("div.strip", items.map(item));
  node.dir = "auto"; // for the arrow keys; the style sheet sets each line's own direction
  // One tab stop for the whole strip. The arrow keys move inside it.
  node.querySelector(".token")?.setAttribute("tabindex", "0");
  return [note && el("p.note", note), node];
}

function tipContent([position, id, text, logprob, , alternatives, more]) {
  const alternative = ([otherId, otherText, otherLogprob]) => {
    const sampled = otherId === null ? otherText === text && otherLogprob === logprob : otherId === id;
    return el(
      sampled ? "li.plain.sampled" : "li.plain",
      el("code", otherText !== null && spaced(otherText), otherId !== null && el("small", ` ${otherId}`)),
      track(otherLogprob === null ? 0 : Math.min(Math.exp(otherLogprob), 1)),
      el("span", String(otherLogprob ?? "none")),
    );
  };
  return [
    text !== null && el("code", spaced(text)),
    facts([
      ["id", String(id ?? "none")],
      ["position", position],
      ["logprob", logprob === null ? "none" : `${logprob} (${percent(logprob)})`],
    ]),
    alternatives.length > 0 && el("ul", alternatives.map(alternative)),
    more > 0 && el("p.note", `${number(more)} more`),
  ].filter(Boolean);
}

function showTip(node) {
  const tip = byId("tip");
  tip.hidden = !tokenOf.has(node);
  if (tip.hidden) return;
  tip.replaceChildren(...tipContent(tokenOf.get(node)));
  const { left, top, bottom } = node.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = bottom + tip.offsetHeight + 16 < clientHeight;
  tip.style.left = `${Math.max(8, Math.min(left, clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${fitsBelow ? bottom + 8 : Math.max(8, top - tip.offsetHeight - 8)}px`;
}

function moveFocus(event) {
  if (event.key === "Escape") showTip(null);
  if (!tokenOf.has(event.target)) return;
  const strip = event.target.parentNode;
  stepFocus(event, [...strip.querySelectorAll(".token")], strip.matches(":dir(rtl)") ? -1 : 1);
}

function watchTokens() {
  addEventListener("mouseover", (event) => showTip(event.target));
  addEventListener("focusin", (event) => showTip(event.target));
  addEventListener("focusout", () => showTip(null));
  addEventListener("scroll", () => showTip(document.querySelector(".token:focus, .token:hover")));
  addEventListener("keydown", moveFocus);
}
