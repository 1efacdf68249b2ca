// An agent with no packages: it streams a reply, answers its tool calls, and is rewarded for looking at the task's word.
import { readFileSync } from "node:fs";

const task = JSON.parse(readFileSync(0, "utf8"));
const parameters = { type: "object", properties: { at: { type: "string" } } };
const tools = [{ type: "function", function: { name: "look", description: "Look at something.", parameters } }];
const messages = [{ role: "system", content: "echo" }, { role: "user", content: task.words }];

async function complete() {
  const response = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.OPENAI_API_KEY}` },
    body: JSON.stringify({ model: process.env.OPENAI_MODEL, messages, tools, stream: true }),
  });
  const events = (await response.text()).split("\n\n").filter((event) => event.startsWith("data: {"));
  const deltas = events.map((event) => JSON.parse(event.slice("data: ".length)).choices[0].delta);
  const content = deltas.map((delta) => delta.content ?? "").join("");
  return { role: "assistant", content, tool_calls: deltas.flatMap((delta) => delta.tool_calls ?? []) };
}

const reply = await complete();
const seen = reply.tool_calls.map((call) => JSON.parse(call.function.arguments).at);
if (seen.length) {
  messages.push(reply, ...reply.tool_calls.map((call) => ({ role: "tool", tool_call_id: call.id, content: "over" })));
  await complete();
}
console.log(JSON.stringify({ reward: Number(seen.includes(task.words)), feedback: "wrong" }));
