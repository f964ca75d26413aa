// The page's behaviour. Whatever comes from the user or the model is set as textContent, never as markup.
import { AT_LIMIT, Chat } from "./chat.js";
import { check } from "./check.js";
import { generate, logitsOf } from "./generate.js";
import { Model, download } from "./seqx.js";
import { Codec } from "./text.js";

const FRAME_MS = 30;
const TO_CONTINUE = "The text to continue";
const $ = (id) => document.getElementById(id);

function report(text, failed = false) {
  $("status").textContent = text;
  $("status").classList.toggle("failed", failed);
}

async function importInstalled(path) {
  try {
    return await import(`./node_modules/${path}`);
  } catch (error) {
    throw new Error(`Run npm install in the package's folder. ${error.message}`);
  }
}

const idCodec = {
  encode(text) {
    const words = text.split(/[\s,[\]]+/).filter(Boolean);
    if (!words.every((word) => /^\d+$/.test(word))) throw new Error("With no tokenizer, give ids such as 1, 2, 3.");
    return words.map(Number);
  },
  decode: (ids) => ids.join(", "),
};

async function loadCodec() {
  const response = await fetch("model.tokenizer.json");
  if (response.status === 404) return idCodec;
  const { Tokenizer } = await importInstalled("@huggingface/tokenizers/dist/tokenizers.min.mjs");
  return new Codec(Tokenizer, await response.json());
}

// An empty field leaves its option at the default.
function chosenOptions() {
  const names = ["temperature", "topK", "topP", "minP", "repetitionPenalty"].filter((name) => $(name).value);
  const sampling = Object.fromEntries(names.map((name) => [name, $(name).valueAsNumber]));
  return { maxTokens: $("count").valueAsNumber, ...sampling };
}

// Takes tokens until they end or the user stops them, and shows their text as it grows.
async function follow(tokens, element, textOf, signal) {
  const [ids, started] = [[], performance.now()];
  let painted = started;
  const paint = () => {
    element.textContent = textOf(ids);
    painted = performance.now();
    report(`${ids.length} tokens, ${Math.round((1000 * ids.length) / (painted - started))} a second`);
  };
  element.textContent = "";
  for await (const id of tokens) {
    ids.push(id);
    if (performance.now() - painted > FRAME_MS) {
      paint();
      await new Promise((resume) => setTimeout(resume)); // lets the browser draw, and hear Stop
    }
    if (signal.aborted) break;
  }
  paint();
}

async function continuePrompt(model, codec, signal) {
  const prompt = codec.encode($("prompt").value);
  if (!prompt.length) throw new Error("Type a prompt first.");
  const given = ($("given").textContent = codec.decode(prompt));
  const tokens = generate(model, prompt, { ...chosenOptions(), vocabulary: codec.vocabulary });
  await follow(tokens, $("made"), (ids) => codec.decode([...prompt, ...ids]).slice(given.length), signal);
}

function addTurn(className, textContent = "") {
  return $("turns").appendChild(Object.assign(document.createElement("p"), { className, textContent }));
}

async function answer(chat, codec, signal) {
  const [text, system] = [$("prompt").value, $("system").value];
  if (!text.trim()) throw new Error("Type a message first.");
  chat.system = system || undefined;
  const tokens = chat.reply(text, chosenOptions());
  addTurn("user", text);
  $("prompt").value = "";
  await follow(tokens, addTurn("assistant"), (ids) => codec.decode(ids), signal);
  if (chat.cutBy) report(`The reply was cut short. ${chat.cutBy === "maxTokens" ? "Allow more tokens." : AT_LIMIT}`);
}

// Returns the conversation, and sets the form up for it.
async function startChat(model, codec) {
  const { Template } = await importInstalled("@huggingface/jinja/dist/index.js");
  const chat = new Chat(model, codec, Template);
  for (const [name, value] of Object.entries(chat.defaults)) $(name).value = value;
  $("count").value = 1024;
  $("clear").onclick = () => {
    chat.messages = [];
    $("turns").replaceChildren();
  };
  $("chatting").onchange = () => {
    const on = $("form").classList.toggle("chatting", $("chatting").checked);
    [$("generate").textContent, $("prompt").placeholder] = on ? ["Send", "Your message"] : ["Generate", TO_CONTINUE];
  };
  $("prompt").onkeydown = (event) => {
    if (!$("chatting").checked || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("generate").click();
  };
  $("mode").hidden = false;
  $("chatting").checked = true;
  $("chatting").onchange();
  return chat;
}

async function replayCases(model) {
  report("Checking…");
  const { passed, agreed, compared } = await check(model, await (await download("cases.bin")).arrayBuffer());
  report(`${passed ? "PASS" : "FAIL"}: ${agreed} of ${compared} values agree with PyTorch.`, !passed);
}

async function busy(job) {
  $("generate").disabled = $("clear").disabled = $("check").disabled = true;
  await job().catch((error) => report(error.message ?? String(error), true));
  $("generate").disabled = $("clear").disabled = $("check").disabled = false;
  $("stop").disabled = true;
}

async function start() {
  const model = await Model.load(await importInstalled("onnxruntime-web/dist/ort.wasm.bundle.min.mjs"));
  const { inputs, outputs, states } = model.manifest;
  const describe = (specs) => specs.map((spec) => `${spec.name}[${spec.shape.join(", ")}]`).join(", ");
  $("about").textContent = `${describe(inputs)} → ${describe(outputs)}, with ${states.length} states`;
  $("check").onclick = () => busy(() => replayCases(model));
  if (logitsOf(model.manifest)) {
    const codec = await loadCodec();
    $("prompt").placeholder = codec === idCodec ? "Token ids, such as 1, 2, 3" : TO_CONTINUE;
    // A template that this Jinja cannot read leaves the rest of the page working.
    const canChat = model.manifest.chat && codec !== idCodec;
    const chat = canChat && (await startChat(model, codec).catch((error) => report(`No chat: ${error.message}`, true)));
    $("form").hidden = false;
    $("form").onsubmit = (event) => {
      event.preventDefault();
      const controller = new AbortController();
      $("stop").onclick = () => controller.abort();
      $("stop").disabled = false;
      const { signal } = controller;
      busy(() => (chat && $("chatting").checked ? answer(chat, codec, signal) : continuePrompt(model, codec, signal)));
    };
  }
  $("check").disabled = false;
  if (!$("status").classList.contains("failed")) report("Ready.");
}

start().catch((error) => report(error.message ?? String(error), true));
