// The arithmetic of a model with a hop: which calls a sequence takes, and which steps of their outputs count.

export const perHop = (manifest, { rate: [more, fewer] }) => (manifest.hop * more) / fewer;

/** Of a whole sequence. */
function outputLength(manifest, spec, steps) {
  const { hop } = manifest;
  return steps && Math.max(Math.floor(steps / hop) * perHop(manifest, spec) + spec.lengths[steps % hop], 0);
}

/** The start and the end of the call that has this hop, if it is one of the first calls. */
export function firstCall(manifest, hop) {
  let end = 0;
  for (const size of manifest.first_calls) {
    if (hop < (end += size)) return [end - size, end];
  }
}

/** How many hops have gone through the graph once so many steps have come. */
export function hopsRun(manifest, steps, ended = false) {
  const filled = (steps + manifest.lead) / manifest.hop;
  if (!ended || !steps) return firstCall(manifest, filled)?.[0] ?? Math.floor(filled);
  const needed = manifest.outputs.map((y) => (outputLength(manifest, y, steps) + y.delay) / perHop(manifest, y));
  const hops = Math.ceil(Math.max(filled, ...needed));
  return firstCall(manifest, hops - 1)?.[1] ?? hops;
}

export function stepsGiven(manifest, spec, steps, ended = false) {
  if (ended) return outputLength(manifest, spec, steps);
  return Math.max(hopsRun(manifest, steps) * perHop(manifest, spec) - spec.delay, 0);
}

/** Entry i along an axis of `from` becomes entry `i + offset` of `to`, if there is one. With no axis, all is copied. */
export function copyAlong(axis, from, to, offset) {
  if (axis < 0) return to.data.set(from.data);
  const count = (sizes) => sizes.reduce((product, size) => product * size, 1);
  const [rows, width] = [count(to.dims.slice(0, axis)), count(to.dims.slice(axis + 1))];
  const [start, stop] = [Math.max(offset, 0), Math.min(offset + from.dims[axis], to.dims[axis])];
  for (let row = 0; start < stop && row < rows; row++) {
    const first = row * from.dims[axis] - offset;
    to.data.set(from.data.subarray((first + start) * width, (first + stop) * width), (row * to.dims[axis] + start) * width);
  }
}
