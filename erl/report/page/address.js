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
