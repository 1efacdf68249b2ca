// Charts, drawn as SVG at their size on the screen.
// With one group a colour is a metric. With several it is a group, and a chart shows one metric at a time.

const compared = report.groups.length > 1;
const MARGIN = { left: 46, right: 10, top: 10, bottom: 22 };
const AXES = ["steps", "tokens", "time"];

const currentAxis = () => (AXES.includes(chosen("axis")) ? chosen("axis") : AXES[0]);
const hiddenGroups = () => chosen("hide").split("-").filter(Boolean).map(Number);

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
  document.querySelector(`#${chart.section} .charts`).append(element("figure.card", caption, legend, plot, tooltip));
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
