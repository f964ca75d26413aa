// Chooses the next token from its scores.

/**
 * A function from the scores and the earlier ids to the next id. The repetition penalty comes first, then the
 * temperature, top-k, top-p and min-p. At temperature 0 it is greedy, and only the penalty has an effect.
 */
export function sampler({ temperature = 0, topK = Infinity, topP = 1, minP = 0, repetitionPenalty = 1 } = {}) {
  if (!(temperature >= 0)) throw new RangeError("The temperature must be at least 0.");
  if (!(topK >= 1)) throw new RangeError("Top-k must be at least 1.");
  if (!(topP > 0 && topP <= 1)) throw new RangeError("Top-p must be above 0 and at most 1.");
  if (!(minP >= 0 && minP <= 1)) throw new RangeError("Min-p must be from 0 to 1.");
  if (!(repetitionPenalty > 0)) throw new RangeError("The repetition penalty must be above 0.");
  return (given, earlier = []) => {
    const scores = Float64Array.from(given);
    for (const id of new Set(earlier)) scores[id] *= scores[id] < 0 ? repetitionPenalty : 1 / repetitionPenalty;
    const best = scores.reduce((most, score) => Math.max(most, score));
    if (!Number.isFinite(best)) throw new Error(`The model gave ${best} as its best score.`);
    if (!temperature) return scores.indexOf(best);
    const weights = scores.map((score) => Math.exp((score - best) / temperature));
    const least = Math.max(minP, leastKept(weights, topK, topP));
    const kept = weights.map((weight) => (weight >= least ? weight : 0));
    let left = Math.random() * sum(kept);
    const id = kept.findIndex((weight) => (left -= weight) < 0);
    return id < 0 ? scores.indexOf(best) : id;
  };
}

const sum = (values) => values.reduce((total, value) => total + value, 0);

// The smallest weight that top-k and then top-p leave.
function leastKept(weights, topK, topP) {
  if (topK >= weights.length && topP === 1) return 0;
  const largest = weights.slice().sort().reverse().subarray(0, topK);
  let left = topP * sum(largest);
  return largest.find((weight) => (left -= weight) <= 0) ?? largest.at(-1);
}
