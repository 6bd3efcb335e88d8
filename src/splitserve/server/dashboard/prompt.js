// The box to try a prompt. It is an ordinary client of the streaming API.

let canChat = false;
let answering = null; // aborts the answer that is coming

function showPromptBox(overview) {
  canChat = overview.can_chat;
  byId("try-kind").textContent = canChat ? "as a chat message" : "as text to continue";
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the answer was cut off");
    const parts = (unfinished + value).split("\n\n");
    unfinished = parts.pop();
    for (const data of parts.map((part) => part.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// Returns what to say of the answer's speed.
async function streamAnswer(prompt, mostTokens, signal) {
  const asked = canChat ? { messages: [{ role: "user", content: prompt }] } : { prompt };
  const body = { ...asked, max_tokens: mostTokens, stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  const response = await call(canChat ? "v1/chat/completions" : "v1/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  });
  if (!response.ok) throw new Error(await refusalOf(response));
  const answer = byId("answer");
  let [first, tokens] = [null, 0];
  for await (const { choices: [choice], usage } of events(response)) {
    first ??= performance.now();
    tokens = usage?.completion_tokens ?? tokens;
    const thought = choice?.delta?.reasoning ?? choice?.delta?.reasoning_content;
    if (thought) answer.append(html("span", { class: "note" }, thought));
    answer.append(choice?.text ?? choice?.delta?.content ?? "");
    answer.scrollTop = answer.scrollHeight;
  }
  const pace = tokens > 1 ? `, then one every ${duration((performance.now() - first) / 1e3 / (tokens - 1))}` : "";
  return `${plural(tokens, "token")}: the first in ${duration((first - began) / 1e3)}${pace}`;
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (answering) return;
  const [note, button] = [byId("try-note"), byId("send")];
  answering = new AbortController();
  byId("answer").replaceChildren();
  byId("answer").hidden = false;
  button.textContent = "Stop";
  note.textContent = "Answering…";
  note.classList.remove("failure");
  try {
    note.textContent = await streamAnswer(byId("prompt").value, byId("length").valueAsNumber, answering.signal);
  } catch (error) {
    const wasStopped = answering.signal.aborted;
    const cause = error instanceof TypeError ? "the server can’t be reached" : error.message;
    note.textContent = wasStopped ? "Stopped." : `Failed: ${cause}`;
    note.classList.toggle("failure", !wasStopped);
  }
  answering = null;
  button.textContent = "Send";
});

byId("send").addEventListener("click", (event) => {
  if (!answering) return;
  event.preventDefault();
  answering.abort();
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
});
