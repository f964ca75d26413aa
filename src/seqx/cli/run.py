"""seqx run"""

import zipfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from seqx.cli.options import Device, Kernels, ModelPath, Tf32, Threads, refuse_overwriting
from seqx.cli.terminal import say, say_table, working
from seqx.errors import InputError


def run(
    model: ModelPath,
    inputs: Annotated[Path, Argument(metavar="INPUTS", help="A .npy file, or a .npz file with the inputs' names.")],
    out: Annotated[Path, Option("--out", "-o", metavar="OUT", help="A .npy file for one output, or a .npz file.")],
    device: Device = "cpu",
    tf32: Tf32 = False,
    threads: Threads = None,
    kernels: Kernels = True,
) -> None:
    """Run whole sequences from a NumPy file, and save the outputs."""
    import numpy as np

    from seqx.parity.torchscript import open_session
    from seqx.runtime.files import read_arrays, replacing

    refuse_overwriting(out, (model, inputs))
    suffix = out.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise InputError(f"The output must end in .npy or .npz, not {out.name!r}.")
    with working(f"Running {model}"):
        arrays = read_arrays(inputs)
        session = open_session(model, device=device, threads=threads, kernels=kernels, tf32=tf32)
        names = [spec.name for spec in session.manifest.outputs]
        if suffix == ".npy" and len(names) > 1:
            raise InputError(f"The model has the outputs {', '.join(names)}. Save them to a .npz file.")
        if not isinstance(arrays, dict):
            arrays = {"arr_0": arrays}
        specs = session.manifest.inputs
        if list(arrays) == [f"arr_{index}" for index in range(len(arrays))] and len(arrays) <= len(specs):
            arrays = dict(zip((spec.name for spec in specs), arrays.values(), strict=False))  # unnamed in np.savez
        result = session.run(**arrays)
        outputs = dict(zip(names, result if isinstance(result, tuple) else (result,), strict=True))
        with replacing(out) as draft:
            if suffix == ".npy":
                with draft.open("wb") as file:  # Given a name in capitals, np.save would add its own suffix.
                    np.save(file, outputs[names[0]])
            else:
                with zipfile.ZipFile(draft, "w") as archive:  # np.savez would take some names for its own options
                    for name, array in outputs.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
    say(f"Wrote {out}")
    say_table([(name, f"{array.dtype}{list(array.shape)}") for name, array in outputs.items()], indent="  ")
