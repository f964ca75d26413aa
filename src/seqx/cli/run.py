"""seqx run"""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from seqx.cli.options import Device, Kernels, ModelPath, Tf32, Threads, refuse_overwriting
from seqx.cli.terminal import say, say_table, working
from seqx.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from seqx.runtime.listening import Outputs
    from seqx.runtime.manifest import Manifest
    from seqx.runtime.session import Session
    from seqx.runtime.sound import Recording

_LOUDEST_USUAL = 2
_Rows = list[tuple[str, str]]


def run(
    model: ModelPath,
    inputs: Annotated[
        Path, Argument(metavar="INPUTS", help="A sound file, a .npy file, or a .npz file with the inputs' names.")
    ],
    out: Annotated[
        Path, Option("--out", "-o", metavar="OUT", help="A sound file, a .npy file for one output, or a .npz file.")
    ],
    sample_rate: Annotated[
        int | None, Option(min=1, max=2**24, metavar="HZ", help="The rate of a sound OUT, if it is not known.")
    ] = None,
    device: Device = "cpu",
    tf32: Tf32 = False,
    threads: Threads = None,
    kernels: Kernels = True,
) -> None:
    """Run a recording or NumPy arrays through a model, and save the outputs."""
    from seqx.parity.torchscript import open_session
    from seqx.runtime.listening import joined, listen
    from seqx.runtime.sound import Recording, is_sound

    refuse_overwriting(out, (model, inputs))
    if out.suffix.lower() not in (".npy", ".npz") and not is_sound(out):
        raise InputError(f"The output must end in .npy or .npz, or be a sound file such as a .wav, not {out.name!r}.")
    if sample_rate and not is_sound(out):
        raise InputError("--sample-rate is that of the sound file to write. seqx does not resample its input.")
    with working(f"Running {model}"):
        recording = Recording(inputs) if is_sound(inputs) else None
        session = open_session(model, device=device, threads=threads, kernels=kernels, tf32=tf32)
        manifest = session.manifest
        names = [spec.name for spec in manifest.outputs]
        if out.suffix.lower() == ".npy" and len(names) > 1:
            raise InputError(f"The model has the outputs {', '.join(names)}. Save them to a .npz file.")
        pieces = listen(session, recording) if recording else _from_arrays(session, inputs)
        if is_sound(out):
            rows = _save_sound(out, manifest, pieces, recording, sample_rate)
        else:
            rows = _save_arrays(out, dict(zip(names, joined(manifest, pieces), strict=True)))
    say(f"Wrote {out}")
    say_table([*rows, *(("note", note) for note in (_notes(manifest, recording) if recording else ()))], indent="  ")


def _from_arrays(session: "Session", path: Path) -> "Iterable[Outputs]":
    from seqx.runtime.files import read_arrays
    from seqx.runtime.listening import as_outputs

    arrays, specs = read_arrays(path), session.manifest.inputs
    if not isinstance(arrays, dict):
        arrays = {"arr_0": arrays}
    if list(arrays) == [f"arr_{index}" for index in range(len(arrays))] and len(arrays) <= len(specs):
        arrays = dict(zip((spec.name for spec in specs), arrays.values(), strict=False))  # unnamed in np.savez
    yield as_outputs(session.run(**arrays))


def _save_arrays(out: Path, outputs: "Mapping[str, np.ndarray]") -> _Rows:
    import numpy as np

    from seqx.runtime.files import replacing

    with replacing(out) as draft:
        if out.suffix.lower() == ".npy":
            with draft.open("wb") as file:  # Given a name in capitals, np.save would add its own suffix.
                np.save(file, next(iter(outputs.values())))
        else:
            with zipfile.ZipFile(draft, "w") as archive:  # np.savez would take some names for its own options
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    return [(name, f"{array.dtype}{list(array.shape)}") for name, array in outputs.items()]


def _save_sound(
    out: Path, manifest: "Manifest", pieces: "Iterable[Outputs]", recording: "Recording | None", rate: int | None
) -> _Rows:
    from seqx.runtime.sound import write_sound
    from seqx.runtime.waveforms import output_layout, output_rate

    place, layout = output_layout(manifest)
    spec = manifest.outputs[place]
    rate = rate or output_rate(spec, recording.rate if recording else None, manifest)
    blocks = (layout.samples(outputs[place]) for outputs in pieces)
    length, channels, peak, is_widened = write_sound(out, blocks, rate, recording.encoding if recording else "PCM_16")
    summary = f"{length / rate:.2f} s at {rate} Hz, {channels} channel{'s' * (channels > 1)}, peak {peak:.3g}"
    loud = "It goes beyond full scale, so it is stored as floats. A player will clip it unless it is turned down."
    return [(spec.name, summary), *[("note", loud)] * is_widened]


def _notes(manifest: "Manifest", recording: "Recording") -> Iterable[str]:
    from seqx.runtime.listening import silence_needed
    from seqx.runtime.waveforms import input_layout

    if not manifest.sample_rate:
        yield f"The model's sample rate is unknown, so {recording.rate} Hz was not checked. Export with --sample-rate."
    if recording.peak > _LOUDEST_USUAL:
        yield f"The input reaches {recording.peak:.3g}, where full scale is 1. The model got it unscaled."
    if input_layout(manifest).channels != recording.channels:
        yield f"The model takes one channel, so each of the {recording.channels} ran as a row of its own."
    if added := silence_needed(manifest, recording.length):
        yield f"{added} samples of silence were added, to give a length that the model takes."
