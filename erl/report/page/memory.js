// The lessons that entered the memory, newest first. Where one replaces another, its new words are marked.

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
  const FIRST_LESSONS = 5;
  const runs = allRuns.filter(({ memory }) => memory.admitted);
  const choice = bind(byId("memory-run"), "memory", { lessons: "" });
  const search = bind(byId("memory-text"), "lesson", { lessons: "" });

  follow(["memory", "lesson", "lessons"], () => {
    const name = offer(choice, runs.map(({ name }) => [name, name]), chosen("memory"));
    const { shown, admitted, replaces } = runs.find((run) => run.name === name).memory;
    const text = typed(search, "lesson");
    const matches = shown.filter(({ source, lesson }) => `${source}\n${lesson}`.toLowerCase().includes(text));
    const count = Math.max(Number(chosen("lessons")) || 0, FIRST_LESSONS);
    const mixed = unique(shown.map(({ source }) => source)).length > 1;

    const items = matches.slice(-count).map((entry) => {
      const before = shown.slice(0, shown.indexOf(entry)).findLast(({ source }) => source === entry.source);
      const place = element("span.muted", `step ${entry.step}`, mixed && ` · ${entry.source}`);
      return element("li", place, element("div.text", replaces ? markNewWords(before?.lesson ?? "", entry.lesson) : entry.lesson));
    });
    byId("lessons").replaceChildren(...items.reverse());
    byId("lessons").hidden = !items.length;
    byId("memory-more").hidden = matches.length <= count;
    byId("memory-more").onclick = () => choose({ lessons: count + 20 });
    byId("memory-marks").hidden = !replaces;
    const sample = shown.length < admitted ? `; this page holds ${shown.length} of them, evenly spaced` : "";
    const found = text ? ` The search finds ${matches.length}.` : "";
    byId("memory-sample").textContent = `${plural(admitted, "lesson")} entered the memory${sample}.${found}`;
  });
}
