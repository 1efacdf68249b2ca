// A chart's values at one place, chosen by a mouse, a tap or the arrow keys.

const KEY_MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

function nearest(items, target, placeOf) {
  return items.reduce((best, item) => (Math.abs(placeOf(item) - target) < Math.abs(placeOf(best) - target) ? item : best));
}

function readoutRow({ label, fill, points }, place, format, style) {
  const point = nearest(points, place, ({ x }) => x);
  const notes = [
    point.low < point.high && `${format(point.low)} to ${format(point.high)}`,
    point.seeds < point.of && `${point.seeds} of ${point.of} seeds`,
    style.place(point.x) !== style.place(place) && `at ${style.place(point.x)}`,
  ];
  const note = element("span.muted", " ", notes.filter(Boolean).join(", "));
  return element("div", key(fill), element("b", format(point.y)), ` ${label}`, note);
}

// Returns the function to call with each new drawing of the plot.
function addReadout(plot, tooltip, format) {
  const cursor = shape("line", { class: "cursor", y1: MARGIN.top });
  let lines = [];
  let frame = null;
  let places = [];
  let shown = null; // one of `places`

  function hide() {
    shown = null;
    tooltip.replaceChildren();
    cursor.remove();
  }

  function show(place) {
    shown = place;
    const at = frame.x(place);
    for (const [name, value] of Object.entries({ x1: at, x2: at, y2: frame.bottom })) cursor.setAttribute(name, value);
    plot.firstChild.append(cursor);
    const rows = lines.map((line) => readoutRow(line, place, format, frame.style));
    tooltip.replaceChildren(element("div.muted", frame.style.place(place)), ...rows);
    const beside = at > plot.clientWidth / 2 ? at - tooltip.offsetWidth - 12 : at + 12;
    tooltip.style.left = `${plot.offsetLeft + Math.max(0, Math.min(beside, plot.clientWidth - tooltip.offsetWidth))}px`;
    tooltip.style.top = `${plot.offsetTop + MARGIN.top}px`;
  }

  plot.onpointermove = plot.onpointerdown = (event) => {
    if (places.length) show(nearest(places, event.clientX - plot.getBoundingClientRect().left, frame.x));
  };
  // A finger leaves as soon as it is lifted. Its values stay until it scrolls, or taps elsewhere.
  plot.onpointerleave = (event) => event.pointerType === "mouse" && hide();
  plot.onpointercancel = plot.onblur = hide;
  document.addEventListener("pointerdown", (event) => event.target === plot || hide());
  plot.onfocus = () => shown === null && places.length && show(places.at(-1));
  plot.onkeydown = (event) => {
    if (event.key === "Escape") return hide();
    if (!(event.key in KEY_MOVES) || event.altKey || event.metaKey || !places.length) return;
    event.preventDefault();
    const from = shown === null ? places.length - 1 : places.indexOf(shown);
    show(places[Math.max(0, Math.min(from + KEY_MOVES[event.key], places.length - 1))]);
  };

  return (newLines, newFrame) => {
    lines = newLines;
    frame = newFrame;
    places = unique(lines.flatMap(({ points }) => points.map(({ x }) => x))).sort((a, b) => a - b);
    if (places.includes(shown)) show(shown);
    else hide();
  };
}
