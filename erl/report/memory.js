// How memory changed: lessons, newest first, with the words that each one brought.

const words = (text) => text.match(/\s+|\S+/g) ?? [];

// `after` as nodes, with the words outside its longest common subsequence with `before` marked.
function markNewWords(before, after) {
  const old = before.match(/\S+/g) ?? [];
  const parts = words(after);
  const common = Array.from({ length: parts.length + 1 }, () => new Uint16Array(old.length + 1));
  for (let i = parts.length - 1; i >= 0; i--) {
    for (let j = old.length - 1; j >= 0; j--) {
      common[i][j] = parts[i] === old[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  let j = 0;
  return parts.map((part, i) => {
    if (!part.trim()) return part;
    while (j < old.length && part !== old[j] && common[i][j + 1] > common[i + 1][j]) j++;
    if (part !== old[j]) return element("ins", part);
    j++;
    return part;
  });
}

if (byId("memory")) {
  const runs = allRuns.filter(({ memory }) => memory.changes);
  const choice = offer(byId("memory-run"), runs.map(({ name }, index) => [index, name]));

  const show = (count) => {
    const { shown, changes } = runs[choice.value].memory;
    const mixed = unique(shown.map(({ source }) => source)).length > 1;
    const first = Math.max(shown.length - count, 0);
    const items = shown.slice(first).map(({ step, source, lesson }, index) => {
      const before = shown.slice(0, first + index).findLast((change) => change.source === source);
      const place = element("span.muted", `step ${step}`, mixed && ` · ${source}`);
      return element("li", place, element("div.text", markNewWords(before?.lesson ?? "", lesson)));
    });
    byId("lessons").replaceChildren(...items.reverse());
    byId("memory-more").hidden = first === 0;
    byId("memory-more").onclick = () => show(count + 20);
    const sample = shown.length < changes ? `; this page holds ${shown.length} of them, evenly spaced` : "";
    byId("memory-sample").textContent = `Memory had ${plural(changes, "change")}${sample}.`;
  };
  choice.onchange = () => show(5);
  show(5);
}
