// Streams a seqx model through onnxruntime-web. Everything that it knows of the model comes from the manifest.

import { copyAlong, firstCall, hopsRun, perHop, stepsGiven } from "./hops.js";

const FORMAT_VERSION = 2;
const FIRST_CAPACITY = 64;
const MOST_HOPS = 256; // in one call

export const ARRAYS = {
  bool: Uint8Array,
  float16: globalThis.Float16Array ?? Uint16Array, // as onnxruntime-web has it. Only caches, which are just moved.
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

export const shapeOf = (spec, sizes) => spec.shape.map((size) => (typeof size === "string" ? sizes[size] : size));
export const countOf = (shape) => shape.reduce((product, size) => product * size, 1);

const timeAxis = (spec) => spec.shape.indexOf("time");

export async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`Cannot fetch ${url}: status ${response.status}.`);
  return response;
}

// A copy in the tensor's own type. Number also reads the manifest's "Infinity" and "NaN".
function convert(dtype, values) {
  if (values instanceof ARRAYS[dtype]) return values.slice();
  return ARRAYS[dtype].from(values, dtype.endsWith("int64") ? (value) => BigInt(value) : Number);
}

export class Model {
  #ort;
  #session;
  #turn = Promise.resolve();

  /** `ort` is the onnxruntime-web module, `folder` the package's URL, and `options` those of its InferenceSession. */
  static async load(ort, folder = "./", options = {}) {
    const base = folder.toString().replace(/\/?$/, "/");
    const manifest = await (await download(`${base}manifest.json`)).json();
    if (manifest.format_version > FORMAT_VERSION) throw new Error("The manifest is newer than this module.");
    const bytes = new Uint8Array(await (await download(`${base}model.onnx`)).arrayBuffer());
    return new Model(ort, await ort.InferenceSession.create(bytes, { logSeverityLevel: 3, ...options }), manifest);
  }

  constructor(ort, session, manifest) {
    this.#ort = ort;
    this.#session = session;
    this.manifest = manifest;
  }

  /** A new stream at the initial state. A model that cannot stream takes one whole sequence from each. */
  stream(batch = this.manifest.step_batch ?? this.manifest.min_batch ?? 1) {
    const { step_batch, min_batch = 1, max_batch } = this.manifest;
    const fits = batch >= min_batch && batch <= (max_batch ?? Infinity) && batch === (step_batch ?? batch);
    if (!Number.isInteger(batch) || !fits) {
      throw new RangeError(`This model does not take a batch of ${batch}.`);
    }
    return new Stream(this, batch);
  }

  /** Run whole sequences from the initial state. The inputs and outputs are those of a stream's `feed`. */
  async run(inputs, batch) {
    return this.stream(batch).feed(inputs, true);
  }

  /** Free the weights. */
  release() {
    return this.inTurn((session) => session.release());
  }

  tensor(spec, data, shape) {
    return new this.#ort.Tensor(spec.dtype, data, shape);
  }

  // A session runs one call at a time, and a stream's chunks must keep their order even if nobody awaits them.
  inTurn(job) {
    const result = this.#turn.then(() => job(this.#session));
    this.#turn = result.catch(() => {});
    return result;
  }
}

class Stream {
  #model;
  #past = {};
  #held = { from: 0 }; // with a hop: the inputs, from the first step that the graph has not had
  steps = 0;

  constructor(model, batch) {
    this.#model = model;
    this.batch = batch;
    this.#start();
  }

  #start() {
    const [model, batch] = [this.#model, this.batch];
    const { hop, hop_slots, first_calls, states } = model.manifest;
    [this.#past, this.#held, this.steps] = [{}, { from: 0 }, 0];
    for (const state of states) {
      const ring = hop && state.window && state.window - 1 + hop_slots * Math.max(MOST_HOPS, ...first_calls);
      const shape = shapeOf(state, { batch, capacity: ring || FIRST_CAPACITY });
      const data = new ARRAYS[state.dtype](countOf(shape));
      const initial = convert(state.dtype, [state.initial].flat());
      if (initial.length === 1) data.fill(initial[0]);
      else for (let at = 0; at < data.length; at += initial.length) data.set(initial, at);
      this.#past[`past.${state.name}`] = model.tensor(state, data, shape);
    }
  }

  /**
   * Run the next chunk. `inputs` maps each name to a flat array in C order, whose size gives the chunk's length.
   * Resolves to the outputs by name, each with `data` and `dims`. A feed that fails leaves the stream as it was.
   * A model with a hop gives the outputs that are ready, which may be more, fewer or none. `ends` adds its `flush`.
   */
  async feed(inputs, ends = false) {
    const { manifest } = this.#model;
    const length = this.#lengthOf(inputs);
    const feeds = Object.fromEntries(manifest.inputs.map((spec) => [spec.name, this.#input(spec, inputs, length)]));
    return this.#model.inTurn(async (session) => {
      if (!manifest.streamable && this.steps) throw new Error(`It does not stream: ${manifest.no_stream_reason}.`);
      const total = this.steps + length;
      if (total > (manifest.max_length ?? Infinity)) {
        throw new RangeError(`This model takes at most ${manifest.max_length} steps, not ${total}.`);
      }
      if (manifest.hop) return this.#advanceHops(session, feeds, total, ends);
      this.#makeRoom(length);
      const results = await session.run({ ...feeds, ...this.#past });
      for (const { name } of manifest.states) this.#past[`past.${name}`] = results[`present.${name}`];
      this.steps = total;
      return Object.fromEntries(manifest.outputs.map(({ name }) => [name, results[name]]));
    });
  }

  /** End the sequence, resolve to the outputs that waited for that, and start a new one. */
  flush() {
    const { hop, outputs } = this.#model.manifest;
    return this.#model.inTurn((session) => {
      if (hop) return this.#advanceHops(session, {}, this.steps, true);
      this.#start();
      return Object.fromEntries(outputs.filter((y) => timeAxis(y) >= 0).map((y) => [y.name, this.#zeros(y, 0)]));
    });
  }

  async #advanceHops(session, feeds, total, ends) {
    const { manifest } = this.#model;
    const { hop, lead, inputs, outputs } = manifest;
    const [first, last] = [hopsRun(manifest, this.steps), hopsRun(manifest, total, ends)];
    const [held, past] = [{ from: first * hop - lead }, { ...this.#past }];
    if (ends && total) {
      this.#requireWhole(total);
      const lengths = new BigInt64Array(this.batch).fill(BigInt(total));
      past["past.length"] = this.#model.tensor({ dtype: "int64" }, lengths, [this.batch]);
    }
    held.inputs = inputs.map((x, index) => {
      const joined = this.#zeros(x, total - held.from);
      if (this.#held.inputs) copyAlong(timeAxis(x), this.#held.inputs[index], joined, this.#held.from - held.from);
      if (feeds[x.name]) copyAlong(timeAxis(x), feeds[x.name], joined, this.steps - held.from);
      return joined;
    });
    const given = outputs.map((y) => stepsGiven(manifest, y, this.steps));
    const ready = outputs.map((y, index) => this.#zeros(y, stepsGiven(manifest, y, total, ends) - given[index]));
    this.#growCaches(past, last * manifest.hop_slots);
    for (let start = first, stop; start < last; start = stop) {
      stop = firstCall(manifest, start)?.[1] ?? Math.min(start + (manifest.step_batch ? 1 : MOST_HOPS), last);
      const pieces = Object.fromEntries(inputs.map((x) => [x.name, this.#zeros(x, (stop - start) * hop)]));
      inputs.forEach((x, index) => copyAlong(timeAxis(x), held.inputs[index], pieces[x.name], (first - start) * hop));
      const results = await session.run({ ...pieces, ...past });
      for (const { name } of manifest.states) past[`past.${name}`] = results[`present.${name}`];
      outputs.forEach((y, index) => {
        copyAlong(timeAxis(y), results[y.name], ready[index], start * perHop(manifest, y) - y.delay - given[index]);
      });
    }
    if (ends) this.#start();
    else [this.#past, this.#held, this.steps] = [past, held, total];
    return Object.fromEntries(outputs.map((y, index) => [y.name, ready[index]]));
  }

  // With a hop, a ring keeps the size that it starts with.
  #growCaches(past, slots) {
    for (const state of this.#model.manifest.states.filter(({ shape, window }) => shape.includes("capacity") && !window)) {
      const [axis, old] = [state.shape.indexOf("capacity"), past[`past.${state.name}`]];
      if (old.dims[axis] >= slots) continue;
      copyAlong(axis, old, (past[`past.${state.name}`] = this.#zeros(state, Math.max(slots, 2 * old.dims[axis]))), 0);
    }
  }

  #zeros(spec, length) {
    const shape = shapeOf(spec, { batch: this.batch, time: length, capacity: length });
    return this.#model.tensor(spec, new ARRAYS[spec.dtype](countOf(shape)), shape);
  }

  #requireWhole(length) {
    const { min_length, length_period: period = 1, length_remainders: remainders = [0] } = this.#model.manifest;
    if (length < min_length) throw new RangeError(`This model needs at least ${min_length} steps.`);
    if (!remainders.includes(length % period)) {
      throw new RangeError(`The length must leave ${remainders.join(" or ")} when divided by ${period}, and ${length} does not.`);
    }
  }

  /** An independent stream that continues from here. It shares the state's tensors, which no feed changes. */
  fork() {
    const twin = new Stream(this.#model, this.batch);
    [twin.#past, twin.#held, twin.steps] = [{ ...this.#past }, this.#held, this.steps];
    return twin;
  }

  #lengthOf(inputs) {
    const { manifest } = this.#model;
    const missing = manifest.inputs.find((spec) => typeof inputs?.[spec.name] !== "object");
    if (missing) throw new TypeError(`The input ${missing.name} is missing, or is not an array.`);
    const spec = manifest.inputs.find((input) => input.shape.includes("time"));
    if (!spec) return 1;
    const steps = inputs[spec.name].length / countOf(shapeOf(spec, { batch: this.batch, time: 1 }));
    const length = Math.round(steps ** (1 / spec.shape.filter((size) => size === "time").length));
    if (!(length >= 1)) throw new RangeError(`${spec.name} is empty.`);
    if (!manifest.streamable) this.#requireWhole(length);
    if (manifest.step_batch && !manifest.hop && length > 1) throw new RangeError("A step file takes one step at a time.");
    return length;
  }

  #input(spec, inputs, length) {
    const values = inputs[spec.name];
    const shape = shapeOf(spec, { batch: this.batch, time: length });
    if (values.length !== countOf(shape)) {
      throw new RangeError(`${spec.name} has ${values.length} values, which do not fill [${spec.shape}].`);
    }
    const [least, greatest] = spec.id_range ?? [0, spec.vocabulary - 1];
    for (const value of values) {
      if (typeof value === "object") throw new TypeError(`${spec.name} must be a flat array of numbers.`);
      if (!spec.dtype.startsWith("float") && !Number.isInteger(Number(value))) {
        throw new TypeError(`${spec.name} takes whole numbers, not ${value}.`);
      }
      if (spec.vocabulary && !(value >= least && value <= greatest)) {
        throw new RangeError(`${spec.name} takes ids from ${least} to ${greatest}, not ${value}.`);
      }
    }
    return this.#model.tensor(spec, convert(spec.dtype, values), shape);
  }

  // Step p lies in slot p % capacity. A cache with a window need hold only that many steps besides the chunk.
  #makeRoom(length) {
    const caches = this.#model.manifest.states.filter(({ shape }) => shape.includes("capacity"));
    const grown = {};
    for (const state of caches) {
      const [axis, old] = [state.shape.indexOf("capacity"), this.#past[`past.${state.name}`]];
      const [slots, reach] = [old.dims[axis], (state.window ?? Infinity) - 1];
      const kept = Math.min(this.steps, reach);
      if (kept + length <= slots) continue;
      const capacity = Math.min(Math.max(kept + length, 2 * slots), reach + length);
      const shape = shapeOf(state, { batch: this.batch, capacity });
      const data = new ARRAYS[state.dtype](countOf(shape));
      const [rows, width] = [countOf(shape.slice(0, axis)), countOf(shape.slice(axis + 1))];
      for (let row = 0; row < rows; row++) {
        for (let step = this.steps - kept; step < this.steps; step++) {
          const from = (row * slots + (step % slots)) * width;
          data.set(old.data.subarray(from, from + width), (row * capacity + (step % capacity)) * width);
        }
      }
      grown[`past.${state.name}`] = this.#model.tensor(state, data, shape);
    }
    Object.assign(this.#past, grown);
  }
}
