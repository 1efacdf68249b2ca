// A bank as it was last saved, with what has gained most first. Or else the lessons that entered the memory, newest
// first: where one replaces another, its new words are marked.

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

function recordOf({ uses, gain }) {
  if (uses === undefined) return null;
  return uses ? element("b", `${plural(uses, "use")}, gain ${gain > 0 ? "+" : ""}${gain}`) : element("b", "not used yet");
}

function memoryNote({ shown, admitted, bank }) {
  const entered = `${plural(admitted, "lesson")} entered the memory`;
  if (!bank) return `${entered}${shown.length < admitted ? `; this page holds ${shown.length} of them, evenly spaced` : ""}.`;
  const sample = shown.length < bank.lessons ? `, of which this page holds ${shown.length}` : "";
  return (
    `At its checkpoint of step ${bank.step} the bank had ${plural(bank.lessons, "lesson")}${sample}. In all, ${entered}. ` +
    "Gain is the mean, over a lesson's uses, of the retry's reward less that of the task's first attempts. " +
    "Those that gained most in all come first."
  );
}

if (byId("memory")) {
  const FIRST_LESSONS = 5;
  const runs = allRuns.filter(({ memory }) => memory.admitted);
  const choice = bind(byId("memory-run"), "memory", { lessons: "" });
  const search = bind(byId("memory-text"), "lesson", { lessons: "" });

  follow(["memory", "lesson", "lessons"], () => {
    const name = offer(choice, runs.map(({ name }) => [name, name]), chosen("memory"));
    const { memory } = runs.find((run) => run.name === name);
    const { shown, replaces, bank } = memory;
    const text = typed(search, "lesson");
    const matches = shown.filter(({ source, lesson }) => `${source}\n${lesson}`.toLowerCase().includes(text));
    const count = Math.max(Number(chosen("lessons")) || 0, FIRST_LESSONS);
    const mixed = unique(shown.map(({ source }) => source)).length > 1;

    const items = matches.slice(-count).map((entry) => {
      const before = shown.slice(0, shown.indexOf(entry)).findLast(({ source }) => source === entry.source);
      const since = entry.step !== null && `${bank ? "since " : ""}step ${entry.step}`;
      const place = element("span.muted", recordOf(entry), [since, mixed && entry.source].filter(Boolean).join(" · "));
      return element("li", place, element("div.text", replaces ? markNewWords(before?.lesson ?? "", entry.lesson) : entry.lesson));
    });
    byId("lessons").replaceChildren(...items.reverse());
    byId("lessons").hidden = !items.length;
    byId("memory-more").hidden = matches.length <= count;
    byId("memory-more").onclick = () => choose({ lessons: count + 20 });
    byId("memory-marks").hidden = !replaces;
    const found = text ? ` The search finds ${matches.length}.` : "";
    byId("memory-sample").textContent = memoryNote(memory) + found;
  });
}
