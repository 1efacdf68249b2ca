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
