// Continues token ids with a language model.

const PIECE = 64; // steps of a prompt in one call, each of which gets a whole row of logits

/** The output that scores the next token, if this is a language model that streams. */
export function logitsOf({ streamable, inputs, outputs }) {
  const only = (shape, allowed) => shape.every((size) => allowed.includes(size));
  if (!streamable || inputs.length > 1 || !inputs[0].dtype.includes("int")) return undefined;
  if (!inputs[0].shape.includes("time") || !only(inputs[0].shape, ["batch", "time"])) return undefined;
  return outputs.find((spec) => spec.logits && only(spec.shape.slice(0, -1), ["batch", "time", 1]));
}

/** Yields up to `maxTokens` ids, each below `vocabulary`. It ends at an end token or the length limit. */
export async function* generate(model, prompt, { maxTokens = 200, temperature = 0, vocabulary = Infinity } = {}) {
  const { manifest } = model;
  const [input, logits] = [manifest.inputs[0], logitsOf(manifest)];
  if (!logits) throw new Error("Generation needs a language model that streams.");
  if (!prompt.length) throw new RangeError("The prompt is empty.");
  if (!(temperature >= 0)) throw new RangeError("The temperature must be at least 0.");
  const width = logits.shape.at(-1);
  const usable = Math.min(width, input.vocabulary ?? width, vocabulary);
  const piece = manifest.step_batch ? 1 : PIECE;
  const stream = model.stream();
  let ids = Array.from(prompt);
  for (let made = 0; made < maxTokens; made++) {
    let scores;
    for (let at = 0; at < ids.length; at += piece) {
      // A step file has a fixed batch, which copies of the one row fill.
      const rows = Array(stream.batch).fill(ids.slice(at, at + piece));
      scores = (await stream.feed({ [input.name]: rows.flat() }))[logits.name].data;
    }
    ids = [choose(scores.subarray(-width).subarray(0, usable), temperature)];
    if (manifest.end_tokens?.includes(ids[0])) return;
    yield ids[0];
    if (stream.steps === manifest.max_length) return;
  }
}

// The best score after Gumbel noise is a sample from the softmax.
function choose(scores, temperature) {
  let [best, bestScore] = [0, -Infinity];
  for (let id = 0; id < scores.length; id++) {
    const score = temperature ? scores[id] / temperature - Math.log(-Math.log(Math.random())) : scores[id];
    if (Number.isNaN(score)) throw new Error("The model's scores hold NaN.");
    if (score > bestScore) [best, bestScore] = [id, score];
  }
  return best;
}
