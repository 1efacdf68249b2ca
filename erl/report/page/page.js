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

// All that a reader has chosen is in the address, after the "#". Controls write to it, and views are drawn from it alone,
// so the two agree after a reload, after Back, and for whoever is sent the link.

const parameters = () => new URLSearchParams(location.hash.slice(1));
const chosen = (name) => parameters().get(name) ?? "";

// An empty value takes its name out of the address.
function addressWith(changes) {
  const changed = parameters();
  for (const [name, value] of [...changed]) if (!value) changed.delete(name);
  for (const [name, value] of Object.entries(changes)) {
    if (value) changed.set(name, value);
    else changed.delete(name);
  }
  return `#${changed}`;
}

const views = [];

// `draw` is called at the start, and whenever one of `names` changes in the address.
function follow(names, draw) {
  let drawn = null;
  views.push(() => {
    const wanted = JSON.stringify(names.map(chosen));
    if (wanted !== drawn) draw();
    drawn = wanted;
  });
}

const drawViews = () => views.forEach((view) => view());

// Letters typed in a row into one `field` are one step for Back.
function choose(changes, field = null) {
  const stillTyping = field !== null && history.state?.field === field;
  history[stillTyping ? "replaceState" : "pushState"]({ field }, "", addressWith(changes));
  drawViews();
}

// Has a control write its value to the address as `name`, with whatever else must then change.
function bind(control, name, others = {}) {
  control.setAttribute("autocomplete", "off"); // or the browser would restore a value of its own on Back
  control.oninput = () => choose({ ...others, [name]: control.value }, control.type === "search" ? name : null);
  return control;
}

// `options` are [value, label] pairs. The first stands in for a choice that is not on offer.
function offer(select, options, value) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([offered]) => String(offered) === value)) select.value = value;
  return select.value;
}

// Gives what is typed, as it is searched for.
function typed(input, name) {
  if (input.value !== chosen(name)) input.value = chosen(name);
  return input.value.trim().toLowerCase();
}

// The cost of reaching a chosen success. The page holds a table and a CSV file for each goal on offer.

if (byId("goal")) {
  const choice = bind(byId("goal"), "goal");
  const options = [...choice.options].map(({ value, label }) => [value, label]);
  const usual = choice.value;
  follow(["goal"], () => {
    const goal = offer(choice, options, chosen("goal") || usual);
    for (const node of document.querySelectorAll("[data-goal]")) node.hidden = node.dataset.goal !== goal;
  });
}

// Draws the page, and again whenever the address changes under it.

function arrive() {
  drawViews();
  if (history.state !== null) return; // a reload, Back or Forward, for which the browser restores the place
  history.replaceState({}, "");
  if (chosen("episode")) byId("episodes")?.scrollIntoView();
}

// A link to a section would otherwise replace the choices in the address.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const section = byId(link.hash.slice(1));
    history.pushState({}, "");
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
}

addEventListener("popstate", arrive);
queueMicrotask(arrive); // once the other scripts, which follow in the same element, have added their views
