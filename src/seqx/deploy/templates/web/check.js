// Replays cases.bin chunk by chunk, and compares the outputs with PyTorch's.
import { ARRAYS, countOf, shapeOf } from "./seqx.js";

/** `cases` is the file's ArrayBuffer. */
export async function check(model, cases) {
  let at = 0;
  const take = (Type, count) => {
    const end = at + count * Type.BYTES_PER_ELEMENT;
    if (end > cases.byteLength) throw new Error("cases.bin is cut short.");
    return new Type(cases.slice(at, (at = end)));
  };
  const number = () => take(Uint32Array, 1)[0];

  if (number() !== 1) throw new Error("cases.bin has an unknown format.");
  let compared = 0;
  let agreed = 0;
  for (let count = number(); count > 0; count--) {
    const stream = model.stream(number());
    for (let chunks = number(); chunks > 0; chunks--) {
      const sizes = { batch: stream.batch, time: number() };
      const read = (spec) => [spec.name, take(ARRAYS[spec.dtype], countOf(shapeOf(spec, sizes)))];
      const outputs = await (sizes.time ? stream.feed(Object.fromEntries(model.manifest.inputs.map(read))) : stream.flush());
      for (const { name } of model.manifest.outputs) {
        for (let samples = number(); samples > 0; samples--, compared++) {
          const got = Math.fround(Number(outputs[name].data[number()]));
          const [value, allowed] = take(Float32Array, 2);
          if (got === value || Math.abs(got - value) <= allowed) agreed++;
        }
      }
    }
  }
  return { passed: compared > 0 && agreed === compared, compared, agreed };
}
