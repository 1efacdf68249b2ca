// Charts, drawn as SVG at their size on the screen.
// With one group a colour is a metric. With several it is a group, and a chart shows one metric at a time.

const compared = report.groups.length > 1;
const MARGIN = { left: 46, right: 10, top: 10, bottom: 22 };
const AXES = ["steps", "tokens", "time"];

const currentAxis = () => (AXES.includes(chosen("axis")) ? chosen("axis") : AXES[0]);
const hiddenGroups = () => chosen("hide").split("-").filter(Boolean).map(Number);

// The arithmetic of the charts. A point is {x, y}, with `low` and `high` where it has a band.

// Linear between neighbours, and null outside `xs`, which ascend.
function interpolate(xs, ys, x) {
  if (!xs.length || x < xs[0] || x > xs.at(-1)) return null;
  let [left, right] = [0, xs.length - 1];
  while (right - left > 1) {
    const middle = (left + right) >> 1;
    if (xs[middle] <= x) left = middle;
    else right = middle;
  }
  if (x === xs[right]) return ys[right];
  return ys[left] + ((ys[right] - ys[left]) * (x - xs[left])) / (xs[right] - xs[left]);
}

function track(run, metric, axis) {
  const series = run.series[metric];
  if (!series) return null;
  const place = (step) => (axis === "steps" ? step : interpolate(run.clock.steps, run.clock[axis], step));
  return { xs: series.steps.map(place), ys: series.values };
}

// One run's own points, or the mean and range of several seeds.
function curve(runs, metric, axis) {
  const tracks = runs.map((run) => track(run, metric, axis)).filter(Boolean);
  if (!tracks.length) return [];
  if (runs.length === 1) {
    const [low, high] = metric === "eval/success" ? ["_low", "_high"].map((end) => runs[0].series[metric + end]?.values) : [];
    return tracks[0].xs.map((x, index) => ({ x, y: tracks[0].ys[index], low: low?.[index], high: high?.[index] }));
  }
  // Seeds spend tokens and time at their own pace, so each is read at the places where any has a point.
  const places = unique(tracks.flatMap(({ xs }) => xs)).sort((a, b) => a - b);
  const ends = new Set(tracks.flatMap(({ xs }) => [xs[0], xs.at(-1)]));
  const stride = Math.ceil(places.length / 300);
  return places
    .filter((x, index) => index % stride === 0 || ends.has(x))
    .map((x) => {
      const ys = tracks.map(({ xs, ys }) => interpolate(xs, ys, x)).filter((y) => y !== null);
      const y = ys.reduce((sum, value) => sum + value) / ys.length;
      return { x, y, low: Math.min(...ys), high: Math.max(...ys), seeds: ys.length, of: runs.length };
    });
}

// Each line's points get the `base` and `top` of their layer.
function stack(lines) {
  let below = { xs: [], ys: [] };
  for (const line of lines) {
    for (const point of line.points) {
      point.base = interpolate(below.xs, below.ys, point.x) ?? 0;
      point.top = point.base + point.y;
    }
    below = { xs: line.points.map(({ x }) => x), ys: line.points.map(({ top }) => top) };
  }
}

// Round values, about `count` of them and at least `least` apart, from at or below `low` to at or above `high`.
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low || 1) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  const last = Math.max(Math.ceil(high / gap - 1e-9), first + 1);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

function compact(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(3)).toExponential();
  const [unit, suffix] = [[1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([unit]) => size >= unit) ?? [1, ""];
  return Number((value / unit).toPrecision(3)) + suffix;
}

const FORMATS = {
  number: compact,
  share: (value) => `${Number((100 * value).toFixed(1))}%`,
  seconds: (value) => (value && value < 1 ? `${compact(1000 * value)} ms` : `${compact(value)} s`),
};

// How an axis that runs up to `end` is counted and worded.
function axisStyle(axis, end) {
  const whole = (value) => Math.round(value).toLocaleString("en");
  if (axis === "steps") return { unit: 1, least: 1, tick: whole, place: (x) => `step ${whole(x)}` };
  if (axis === "tokens") return { unit: 1, least: 1, tick: compact, place: (x) => `${compact(x)} tokens` };
  const [unit, word] = end > 3 * 3600 ? [3600, "h"] : end > 300 ? [60, "min"] : [1, "s"];
  const text = (x) => `${compact(x / unit)} ${word}`;
  return { unit, least: 0, tick: text, place: text };
}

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

// Drawing.

function linesOf(chart, metric, axis) {
  const lines = compared
    ? report.groups.map(({ label, runs }, index) => ({
        label,
        fill: colour(index),
        points: hiddenGroups().includes(index) ? [] : curve(runs, metric, axis),
      }))
    : chart.lines.map(([metric, label], index) => ({ label, fill: colour(index), points: curve(allRuns, metric, axis) }));
  return lines.filter(({ points }) => points.length);
}

// All charts share one horizontal range, so that they can be read against each other.
function axisEnd(axis) {
  const runs = report.groups.filter((_, index) => !hiddenGroups().includes(index)).flatMap(({ runs }) => runs);
  return Math.max(0, ...runs.map(({ clock }) => clock[axis].at(-1) ?? 0)) || 1;
}

function drawFrame(svg, chart, lines, axis, { width, height }) {
  const values = lines.flatMap(({ points }) => points.flatMap(({ y, low, high, top }) => (top ? [top] : [y, low ?? y, high ?? y])));
  const [low, high] = values.reduce(([low, high], y) => [Math.min(low, y), Math.max(high, y)], [0, 0]);
  const levels = chart.unit === "share" && high > 0.5 ? [0, 0.25, 0.5, 0.75, 1] : ticks(low, high, 4);
  const end = axisEnd(axis);
  const style = axisStyle(axis, end);
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (value) => MARGIN.left + (value / end) * (right - MARGIN.left);
  const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);

  for (const level of levels) {
    svg.append(
      shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
      shape("text", { x: MARGIN.left - 6, y: y(level) + 4, "text-anchor": "end" }, FORMATS[chart.unit](level)),
    );
  }
  const marks = ticks(0, end / style.unit, Math.max(3, width / 70), style.least).map((mark) => mark * style.unit);
  for (const mark of marks.filter((mark) => mark <= end * 1.001)) {
    const anchor = x(mark) > right - 12 ? "end" : "middle";
    svg.append(shape("text", { class: "mark", x: x(mark), y: height - 4, "text-anchor": anchor }, style.tick(mark)));
  }
  return { x, y, bottom, style };
}

function drawLine(svg, { points, fill }, { x, y }) {
  const path = (some, field) => some.map((point) => `${x(point.x).toFixed(1)},${y(point[field]).toFixed(1)}`).join(" ");
  const between = (name, upper, lower) =>
    shape("polygon", { class: name, fill, points: `${path(points, upper)} ${path([...points].reverse(), lower)}` });
  if (points[0].top !== undefined) return svg.append(between("area", "top", "base"));
  if (points.every(({ low, high }) => low !== undefined && high !== undefined)) svg.append(between("band", "high", "low"));

  const partial = (index) => [points[index - 1], points[index]].some(({ seeds, of }) => seeds < of);
  for (let start = 1, index = 1; index < points.length; index++) {
    if (index + 1 < points.length && partial(index + 1) === partial(start)) continue;
    const stretch = path(points.slice(start - 1, index + 1), "y");
    svg.append(shape("polyline", { class: partial(start) ? "line partial" : "line", stroke: fill, points: stretch }));
    start = index + 1;
  }
  if (points.length <= 16) {
    for (const point of points) svg.append(shape("circle", { cx: x(point.x), cy: y(point.y), r: 2.5, fill }));
  }
}

// A chart as a file of its own, with its title and legend. It has no style sheet, so each shape gets its computed style.

const SAVED = { width: 640, height: 320, padding: 14, line: 18, letter: 8 };
const SAVED_STYLES = ["fill", "stroke", "stroke-width", "stroke-dasharray", "stroke-linejoin", "opacity", "font-size", "font-family"];

function savedChart(chart, title, lines, axis, plot) {
  const { width, height, padding, line, letter } = SAVED;
  const top = padding + line * (lines.length + 1);
  const longest = Math.max(...[title, ...lines.map(({ label }) => label)].map((text) => text.length));
  const size = { width: Math.max(width, letter * longest + line) + 2 * padding, height: top + height + line + padding };
  const svg = shape("svg", { ...size, viewBox: `0 0 ${size.width} ${size.height}` });
  const drawing = shape("g", { transform: `translate(${padding} ${top})` });
  const frame = drawFrame(drawing, chart, lines, axis, SAVED);
  for (const each of [...lines].reverse()) drawLine(drawing, each, frame);
  drawing.append(shape("text", { x: (width + MARGIN.left) / 2, y: height + line - 4, "text-anchor": "middle" }, axis));
  const legend = lines.flatMap(({ label, fill }, index) => {
    const y = padding + line * (index + 2) - 6;
    return [shape("rect", { x: padding, y: y - 9, width: 10, height: 10, rx: 3, fill }), shape("text", { x: padding + 16, y }, label)];
  });
  const heading = shape("text", { class: "title", x: padding, y: padding + line - 6, "font-weight": "bold" }, title);
  svg.append(shape("rect", { ...size, fill: "var(--card)" }), heading, ...legend, drawing);

  plot.append(svg);
  for (const node of svg.querySelectorAll(":not(g)")) {
    const style = getComputedStyle(node);
    for (const name of SAVED_STYLES) node.setAttribute(name, style.getPropertyValue(name));
  }
  svg.remove();
  return new XMLSerializer().serializeToString(svg);
}

function download(title, text) {
  const link = element("a");
  link.download = `${title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 80)}.svg`;
  link.href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(text)}`;
  link.click();
}

function addChart(chart) {
  const plot = element("div.plot");
  const legend = element("div.legend");
  const tooltip = element("div.tooltip");
  Object.assign(plot, { tabIndex: 0, role: "application", ariaLabel: `${chart.title}. The arrow keys read its values.` });
  tooltip.role = "status";
  const metricName = `${chart.section}.${chart.title}`; // in the address
  const choice = bind(element("select"), metricName);
  choice.ariaLabel = `Metric of ${chart.title}`;
  // A lone line needs its label too, unless the note already says what it is.
  const labelled = chart.lines.length > 1 || !chart.note || chart.section === "environment";
  choice.hidden = !(compared && labelled);
  const interval = allRuns.length === 1 && chart.lines[0][0] === "eval/success";
  const note = element("span.muted", chart.note, interval && " The band is the 95% interval over tasks.");
  const caption = element("figcaption", element("h3", chart.title), note, choice);
  const save = element("button.save", "SVG");
  save.title = save.ariaLabel = `Save ${chart.title} as SVG`;
  document.querySelector(`#${chart.section} .charts`).append(element("figure.card", caption, legend, plot, tooltip, save));
  const updateReadout = addReadout(plot, tooltip, FORMATS[chart.unit]);

  function draw() {
    const axis = currentAxis();
    const lines = linesOf(chart, offer(choice, chart.lines, chosen(metricName)), axis);
    if (chart.stacked && !compared && lines.every(({ points }) => points.length > 1)) stack(lines);
    if (!compared && labelled) {
      legend.replaceChildren(...lines.map(({ label, fill }) => element("span", key(fill), label)));
    }
    const svg = shape("svg", { role: "img", "aria-label": `${chart.title} against ${axis}` });
    const frame = drawFrame(svg, chart, lines, axis, plot.getBoundingClientRect());
    for (const line of [...lines].reverse()) drawLine(svg, line, frame);
    plot.replaceChildren(svg);
    updateReadout(lines, frame);
    const title = choice.hidden ? chart.title : `${chart.title}: ${choice.selectedOptions[0].label}`;
    save.onclick = () => download(title, savedChart(chart, title, lines, axis, plot));
  }
  follow(["axis", "hide", metricName], draw);
  new ResizeObserver(draw).observe(plot);
}

function addGroupButton({ label }, index) {
  const button = element("button", key(colour(index)), label);
  button.title = "Show or hide this group";
  button.onclick = () => {
    const others = hiddenGroups().filter((hidden) => hidden !== index);
    choose({ hide: (hiddenGroups().includes(index) ? others : [...others, index]).join("-") });
  };
  follow(["hide"], () => (button.ariaPressed = String(!hiddenGroups().includes(index))));
  byId("groups").append(button);
}

// Groups cannot share a chart with both, so first attempts and retries get one each.
function separated(chart) {
  if (!compared || chart.lines[0][0] !== "success/first") return [chart];
  return chart.lines.map((line, index) => ({
    ...chart,
    title: index ? "Retry success" : "First-attempt success",
    note: index ? "Over retried episodes only." : "In training.",
    lines: [line],
  }));
}

if (report.charts.length) {
  report.charts.flatMap(separated).forEach(addChart);
  if (compared) report.groups.forEach(addGroupButton);
  for (const radio of document.querySelectorAll("#axis input")) {
    bind(radio, "axis");
    follow(["axis"], () => (radio.checked = radio.value === currentAxis()));
  }
}
