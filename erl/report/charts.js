// Charts, drawn as SVG at their size on the screen.
// With one group a colour is a metric. With several it is a group, and a chart shows one metric at a time.

const compared = report.groups.length > 1;
const hiddenGroups = new Set();
const MARGIN = { left: 46, right: 10, top: 10, bottom: 22 };

const currentAxis = () => document.querySelector("#axis :checked").value;

function linesOf(chart, metric, axis) {
  const lines = compared
    ? report.groups.map(({ label, runs }, index) => ({
        label,
        fill: colour(index),
        points: hiddenGroups.has(index) ? [] : curve(runs, metric, axis),
      }))
    : chart.lines.map(([metric, label], index) => ({ label, fill: colour(index), points: curve(allRuns, metric, axis) }));
  return lines.filter(({ points }) => points.length);
}

// All charts share one horizontal range, so that they can be read against each other.
function axisEnd(axis) {
  const runs = report.groups.filter((_, index) => !hiddenGroups.has(index)).flatMap(({ runs }) => runs);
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

function followPointer(plot, tooltip, chart, lines, frame) {
  const cursor = shape("line", { class: "cursor", y1: MARGIN.top, y2: frame.bottom });
  const format = FORMATS[chart.unit];
  const nearest = (points, at) =>
    points.reduce((best, point) => (Math.abs(frame.x(point.x) - at) < Math.abs(frame.x(best.x) - at) ? point : best));
  const row = ({ label, fill, points }, place) => {
    const point = nearest(points, frame.x(place));
    const notes = [
      point.low < point.high && `${format(point.low)} to ${format(point.high)}`,
      point.seeds < point.of && `${point.seeds} of ${point.of} seeds`,
      frame.style.place(point.x) !== frame.style.place(place) && `at ${frame.style.place(point.x)}`,
    ];
    const note = element("span.muted", " ", notes.filter(Boolean).join(", "));
    return element("div", key(fill), element("b", format(point.y)), ` ${label}`, note);
  };
  plot.onpointermove = plot.onpointerdown = (event) => {
    if (!lines.length) return;
    const at = event.clientX - plot.getBoundingClientRect().left;
    const place = nearest(lines.map(({ points }) => nearest(points, at)), at).x;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, frame.x(place));
    plot.firstChild.append(cursor);
    tooltip.replaceChildren(element("div.muted", frame.style.place(place)), ...lines.map((line) => row(line, place)));
    tooltip.hidden = false;
    const beside = at > plot.clientWidth / 2 ? at - tooltip.offsetWidth - 12 : at + 12;
    tooltip.style.left = `${plot.offsetLeft + Math.max(0, Math.min(beside, plot.clientWidth - tooltip.offsetWidth))}px`;
    tooltip.style.top = `${plot.offsetTop + MARGIN.top}px`;
  };
  plot.onpointerleave = () => {
    tooltip.hidden = true;
    cursor.remove();
  };
}

// Adds the chart to its section, and returns the function that draws it.
function addChart(chart) {
  const [plot, legend, tooltip] = [element("div.plot"), element("div.legend"), element("div.tooltip")];
  const choice = offer(element("select"), chart.lines);
  choice.ariaLabel = `Metric of ${chart.title}`;
  // A lone line needs its label too, unless the note already says what it is.
  const labelled = chart.lines.length > 1 || !chart.note;
  choice.hidden = !(compared && labelled);
  tooltip.hidden = true;
  const interval = allRuns.length === 1 && allRuns[0].series[`${chart.lines[0][0]}_low`];
  const note = element("span.muted", chart.note, interval && " The band is the 95% interval over tasks.");
  const caption = element("figcaption", element("h3", chart.title), note, choice);
  document.querySelector(`#${chart.section} .charts`).append(element("figure.card", caption, legend, plot, tooltip));

  function draw() {
    const axis = currentAxis();
    const lines = linesOf(chart, choice.value, axis);
    if (chart.stacked && !compared && lines.every(({ points }) => points.length > 1)) stack(lines);
    if (!compared && labelled) {
      legend.replaceChildren(...lines.map(({ label, fill }) => element("span", key(fill), label)));
    }
    const svg = shape("svg", { role: "img", "aria-label": `${chart.title} against ${axis}` });
    const frame = drawFrame(svg, chart, lines, axis, plot.getBoundingClientRect());
    for (const line of [...lines].reverse()) drawLine(svg, line, frame);
    plot.replaceChildren(svg);
    followPointer(plot, tooltip, chart, lines, frame);
  }
  choice.onchange = draw;
  new ResizeObserver(draw).observe(plot);
  return draw;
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
  const drawers = report.charts.flatMap(separated).map(addChart);
  const drawAll = () => drawers.forEach((draw) => draw());
  byId("axis").onchange = drawAll;
  for (const [index, group] of compared ? report.groups.entries() : []) {
    const button = element("button", key(colour(index)), group.label);
    button.ariaPressed = "true";
    button.title = "Show or hide this group";
    button.onclick = () => {
      if (!hiddenGroups.delete(index)) hiddenGroups.add(index);
      button.ariaPressed = String(!hiddenGroups.has(index));
      drawAll();
    };
    byId("groups").append(button);
  }
}
