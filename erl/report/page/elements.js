// What the other scripts share. Text reaches the page as text nodes only, and is never parsed as HTML.

const report = JSON.parse(document.getElementById("data").textContent);
const allRuns = report.groups.flatMap((group) => group.runs);

const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// `spec` is a tag with classes, as in "p.muted". Children that are false, null or empty are left out.
function element(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Past the palette, hues a golden angle apart.
const colour = (index) => (index < 8 ? `var(--c${index})` : `hsl(${(index * 137.5) % 360} 55% 52%)`);

function key(fill) {
  const node = element("span.key");
  node.style.background = fill;
  return node;
}

for (const node of document.querySelectorAll(".key[data-group]")) node.style.background = colour(+node.dataset.group);
