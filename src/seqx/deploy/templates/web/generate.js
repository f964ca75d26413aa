// Continues token ids with a language model.
import { sampler } from "./sampling.js";

const PIECE = 64; // steps of a prompt in one call, each of which gets a whole row of logits

/** The output that scores the next token, if this is a language model that streams. */
export function logitsOf({ streamable, inputs, outputs }) {
  const only = (shape, allowed) => shape.every((size) => allowed.includes(size));
  if (!streamable || inputs.length > 1 || !inputs[0].dtype.includes("int")) return undefined;
  if (!inputs[0].shape.includes("time") || !only(inputs[0].shape, ["batch", "time"])) return undefined;
  return outputs.find((spec) => spec.logits && only(spec.shape.slice(0, -1), ["batch", "time", 1]));
}

/** Feeds some ids of one sequence, and gives the scores of the next token. */
export async function scoresAfter({ manifest }, stream, ids) {
  const [input, logits] = [manifest.inputs[0], logitsOf(manifest)];
  const piece = manifest.step_batch ? 1 : PIECE;
  let scores;
  for (let at = 0; at < ids.length; at += piece) {
    // A step file has a fixed batch, which copies of the one row fill.
    const rows = Array(stream.batch).fill(ids.slice(at, at + piece));
    scores = (await stream.feed({ [input.name]: rows.flat() }))[logits.name].data;
  }
  return scores.subarray(-logits.shape.at(-1)).subarray(0, input.vocabulary ?? Infinity);
}

/**
 * Yields up to `maxTokens` ids, each below `vocabulary`. It ends at an end token or the length limit.
 * A `stream` must have seen a start of the prompt, and not all of it. The other options are those of `sampler`.
 */
export async function* generate(model, prompt, { maxTokens = 200, vocabulary = Infinity, stream, ...sampling } = {}) {
  const { manifest } = model;
  if (!logitsOf(manifest)) throw new Error("Generation needs a language model that streams.");
  if (!prompt.length) throw new RangeError("The prompt is empty.");
  const [choose, ids] = [sampler(sampling), Array.from(prompt, Number)];
  stream ??= model.stream();
  for (let made = 0; made < maxTokens; made++) {
    const scores = await scoresAfter(model, stream, ids.slice(stream.steps));
    const id = choose(scores.subarray(0, vocabulary), ids);
    if (manifest.end_tokens?.includes(id)) return;
    ids.push(id);
    yield id;
    if (stream.steps === manifest.max_length) return;
  }
}
