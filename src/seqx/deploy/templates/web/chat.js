// A conversation with a language model, whose state is kept from turn to turn.
import { generate, scoresAfter } from "./generate.js";
import { sampler } from "./sampling.js";

export const AT_LIMIT = "The model is at its length limit, so start a new chat.";

const OPTIONS = {
  temperature: "temperature",
  top_k: "topK",
  top_p: "topP",
  min_p: "minP",
  repetition_penalty: "repetitionPenalty",
};
const ANOTHER_TURN = [{ role: "assistant", content: "a" }, { role: "user", content: "b" }];

// In one pass, and the longest first, as a tokenizer finds its added tokens.
function replacer(pairs) {
  const replacements = new Map(pairs);
  const names = [...replacements.keys()].sort((one, other) => other.length - one.length);
  const pattern = new RegExp(names.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|") || "(?!)", "g");
  return (text) => text.replace(pattern, (name) => replacements.get(name));
}

function sharedLength(one, other) {
  const differing = one.findIndex((id, place) => id !== other[place]);
  return differing < 0 ? one.length : differing;
}

/**
 * Only the template can write a control token. Their names in messages are hidden while it renders. Those that are
 * then in its output get secret new names, which a copy of the tokenizer knows in place of the old ones.
 */
export function chatTemplate({ template, special_tokens }, codec, Template) {
  const compiled = new Template(template);
  // Some models mark their turns with tokens that are not special. Other added tokens are just words.
  const written = [template, ...Object.values(special_tokens)].join("\n");
  const secret = crypto.getRandomValues(new Uint32Array(3)).join("");
  const control = codec.addedTokens
    .filter(({ special, content }) => special || (/^[<[]/.test(content) && written.includes(content)))
    .map(({ id, special, content }) => ({ special, content, alias: `<${secret}:${id}>`, hidden: `(${secret}:${id})` }));
  const hider = (tokens) => replacer(tokens.map(({ content, hidden }) => [content, hidden]));
  // A template looks in a reply for the model's own marks, such as the end of its thoughts.
  const [hide, hideInReply] = [hider(control), hider(control.filter(({ special }) => special))];
  const aliases = control.map(({ content, alias }) => [content, alias]);
  const finish = replacer([...aliases, ...control.map(({ content, hidden }) => [hidden, content])]);
  const encoder = codec.renamed(new Map(aliases));
  const text = (conversation) => {
    const messages = conversation.map(({ role, content }) => ({
      role,
      content: (role === "assistant" ? hideInReply : hide)(content),
    }));
    return compiled.render({ tools: null, documents: null, add_generation_prompt: true, ...special_tokens, messages });
  };
  return { text, ids: (conversation) => encoder.encode(finish(text(conversation)), false) };
}

export class Chat {
  #model;
  #codec;
  #template;
  #stream;
  #ids = []; // the stream has seen a start of these
  #kept; // a start of the conversation, and a stream that has seen it
  /** The system prompt, if any, and the turns so far. Both may be changed between turns. */
  system;
  messages = [];
  /** "maxTokens" or "length limit", if that cut the last reply short. */
  cutBy;

  constructor(model, codec, Template) {
    const { chat } = model.manifest;
    if (!chat) throw new Error("This model has no chat template.");
    [this.#model, this.#codec, this.#stream] = [model, codec, model.stream()];
    this.#template = chatTemplate(chat, codec, Template);
    const stated = Object.entries(OPTIONS).filter(([name]) => name in chat.sampling);
    this.defaults = Object.fromEntries(stated.map(([name, option]) => [option, chat.sampling[name]]));
  }

  /** The ids of the reply to a message. Finish or leave one reply before asking for the next. */
  reply(content, { maxTokens = 1024, ...given } = {}) {
    const options = { ...this.defaults, ...given, maxTokens };
    sampler(options); // a bad option is refused before the conversation changes
    const opening = this.system === undefined ? [] : [{ role: "system", content: this.system }];
    const probe = "5550123";
    if (opening.length && !this.#template.text([{ role: "system", content: probe }, ANOTHER_TURN[1]]).includes(probe)) {
      throw new Error("This model's chat template drops a system prompt. Put its text in the first message.");
    }
    const messages = [...opening, ...this.messages, { role: "user", content }];
    const ids = this.#template.ids(messages);
    if (ids.length > (this.#model.manifest.max_length ?? Infinity)) throw new RangeError(AT_LIMIT);
    return this.#reply(messages, ids, options);
  }

  async *#reply(messages, ids, options) {
    await this.#goTo(ids, this.#lasting(messages, ids));
    const [reply, made, stream] = [{ role: "assistant", content: "" }, [], this.#stream];
    this.messages.push(messages.at(-1), reply);
    this.cutBy = undefined;
    try {
      for await (const id of generate(this.#model, ids, { ...options, stream, vocabulary: this.#codec.vocabulary })) {
        made.push(id);
        this.#ids.push(id);
        yield id;
      }
      // Only an end token is chosen after every id has been fed.
      if (stream.steps < this.#ids.length) this.cutBy = made.length < options.maxTokens ? "length limit" : "maxTokens";
    } finally {
      reply.content = this.#codec.decode(made);
    }
  }

  // How many of the ids the next turn is likely to begin with. The last may yet merge with the reply's first.
  #lasting(messages, ids) {
    try {
      return sharedLength(ids, this.#template.ids([...messages, ...ANOTHER_TURN])) - 1;
    } catch {
      return 0;
    }
  }

  // The next turn goes back to the kept stream if the template rewrites this one, or if the reply's text gives other
  // tokens than those that the model chose.
  async #goTo(ids, lasting) {
    const leadsToThem = (start) => start.length < ids.length && sharedLength(start, ids) === start.length;
    if (!leadsToThem(this.#ids.slice(0, this.#stream.steps))) {
      this.#stream = this.#kept && leadsToThem(this.#kept.ids) ? this.#kept.stream.fork() : this.#model.stream();
    }
    this.#ids = [...ids];
    if (this.#stream.steps < lasting) {
      await scoresAfter(this.#model, this.#stream, ids.slice(this.#stream.steps, lasting));
      this.#kept = { ids: ids.slice(0, lasting), stream: this.#stream.fork() };
    }
  }
}
