"""Builds a wheel of the part of this installation that runs and checks files, for a device with no torch."""

import base64
import hashlib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import seqx
from seqx.kernels.targets import PLATFORMS

_SOURCES = ("*.py", "py.typed", "cli/*.py", "parity/*.py", "runtime/**/*.py")
# It takes the full package's name, since it has the same files: pip then replaces one with the other.
_METADATA = """\
Metadata-Version: 2.1
Name: seqx
Version: {version}
Summary: The part of seqx that runs and checks exported models
License: Apache-2.0
Requires-Python: {python}
Requires-Dist: numpy>=1.26
Requires-Dist: onnxruntime>=1.18
Provides-Extra: cli
Requires-Dist: jinja2>=3.1.6; extra == "cli"
Requires-Dist: rich>=13; extra == "cli"
Requires-Dist: soundfile>=0.13; extra == "cli"
Requires-Dist: tokenizers>=0.20,<1; extra == "cli"
Requires-Dist: typer>=0.16; extra == "cli"
"""


def write_runtime_wheel(platform: str, library: Path, folder: Path) -> None:
    installed, root = distribution("seqx"), Path(seqx.__file__).parent
    version, tag = f"{installed.version}+runtime", f"py3-none-{PLATFORMS[platform].wheel_tag}"
    sources = sorted(path for pattern in _SOURCES for path in root.glob(pattern))
    files = {f"seqx/{path.relative_to(root).as_posix()}": path.read_bytes() for path in sources}
    files[f"seqx/runtime/lib/{library.name}"] = library.read_bytes()
    info = f"seqx-{version}.dist-info"
    texts = {
        "METADATA": _METADATA.format(version=version, python=installed.metadata["Requires-Python"]),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: seqx\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "entry_points.txt": "[console_scripts]\nseqx = seqx.cli:main\n",
        "LICENSE": installed.read_text("licenses/LICENSE") or "",
    }
    files |= {f"{info}/{name}": text.encode() for name, text in texts.items()}
    record = "".join(f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(folder / f"seqx-{version}-{tag}.whl", "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with no date, so that equal inputs give equal checksums
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
