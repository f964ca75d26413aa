"""Reads and writes sound files a block at a time, through libsndfile."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seqx.errors import InputError
from seqx.runtime.files import replacing
from seqx.runtime.manifest import BATCH, Manifest
from seqx.runtime.waveforms import Layout, input_layout

BLOCK = 2**15  # samples; about two seconds of speech

_FORMATS = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3", ".aif": "AIFF", ".aiff": "AIFF"}
_LOSSLESS = ("PCM_16", "PCM_24", "PCM_32", "FLOAT")
_MOST_WAV_SAMPLES = 2**30 - 2**10  # of four bytes each; its header counts in 32 bits
_EXCERPTS = 12


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in _FORMATS


def _soundfile() -> Any:
    try:
        import soundfile
    except (ImportError, OSError) as error:  # the second, if it finds no libsndfile
        raise InputError(f"Sound files need the soundfile package: pip install soundfile. ({error})") from error
    return soundfile


class Recording:
    """An open sound file. Its samples come as float32 [samples, channels], with full scale at 1."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path, self._file = path, file
        self.rate, self.channels, self.length, self.encoding = file.samplerate, file.channels, file.frames, file.subtype
        if not self.length:
            raise InputError(f"{path} holds no samples.")

    def read(self, start: int, count: int) -> np.ndarray:
        try:
            if start != self._file.tell():
                self._file.seek(start)
            block = self._file.read(count, "float32", always_2d=True)
        except _soundfile().LibsndfileError as error:
            raise InputError(f"{self.path} is damaged after {start / self.rate:.1f} s: {error.error_string}") from error
        if not np.isfinite(block).all():
            place = start + np.argmin(np.isfinite(block).all(1))
            raise InputError(f"{self.path} holds NaN or infinity at {place / self.rate:.3f} s.")
        return block

    def blocks(self, size: int = BLOCK) -> Iterator[np.ndarray]:
        start = 0
        while len(block := self.read(start, size)):
            yield block
            start += len(block)

    def loudest(self) -> np.ndarray:
        """One block, or all of a shorter recording."""
        return max(self.blocks(), key=lambda block: (len(block), np.square(block).sum()))

    def require_rate(self, rate: int | None) -> None:
        if rate and rate != self.rate:
            raise InputError(
                f"{self.path} is sampled at {self.rate} Hz, and the model takes {rate} Hz. "
                f"Convert it first, as with: ffmpeg -i {self.path.name} -ar {rate} converted.wav"
            )

    def rows(self, block: np.ndarray, layout: Layout, most_rows: int | None = None) -> np.ndarray:
        """As [rows, samples, channels]. A model for one channel takes each channel as a row."""
        if layout.channels == self.channels:
            return block[None]
        if layout.channels == 1 and BATCH in layout.shape and self.channels <= (most_rows or self.channels):
            return block.T[:, :, None]
        raise InputError(
            f"{self.path} has {self.channels} channel{'s' * (self.channels > 1)}, and the model takes "
            f"{layout.channels}. Convert it first, as with: "
            f"ffmpeg -i {self.path.name} -ac {layout.channels} converted.wav"
        )


@contextmanager
def reading(path: Path) -> Iterator[Recording]:
    soundfile = _soundfile()
    try:
        path.open("rb").close()  # libsndfile does not say why it cannot open a file
        file = soundfile.SoundFile(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is not a sound file that can be read: {error.error_string}") from error
    with file:
        yield Recording(path, file)


def excerpts(path: Path, manifest: Manifest) -> np.ndarray:
    """The model's input, with a few stretches from all over a recording as its rows."""
    layout = input_layout(manifest)
    with reading(path) as recording:
        recording.require_rate(manifest.sample_rate)
        count = manifest.fitted_batch(_EXCERPTS) if BATCH in layout.shape else 1
        size = min(BLOCK * _EXCERPTS // count, max(recording.length // count, min(BLOCK, recording.length // 3)))
        size = manifest.fitted_length(size)
        if recording.length < 2 * size and (count > 1 or recording.length < size):
            raise InputError(f"{path} is too short to calibrate on one part of it and measure on another.")
        starts = np.linspace(0, recording.length - size, min(count, recording.length // size)).astype(int)
        rows = [recording.rows(recording.read(start, size), layout, manifest.max_batch) for start in starts.tolist()]
    return layout.arranged(np.concatenate([part for part in rows if part.shape[1] == size]))


class Written(NamedTuple):
    length: int
    channels: int
    peak: float
    is_widened: bool  # to floats, since whole numbers would have clipped


def write_sound(path: Path, blocks: Iterable[np.ndarray], rate: int, encoding: str = "PCM_16") -> Written:
    """From blocks of [samples, channels]. They wait on disk until their peak is known, so that nothing is clipped."""
    soundfile, kind = _soundfile(), _FORMATS[path.suffix.lower()]
    with replacing(path) as draft, tempfile.TemporaryFile(dir=draft.parent) as spool:
        length, channels, peak = 0, 1, 0.0
        for block in blocks:
            if not np.isfinite(block).all():
                place = length + np.argmin(np.isfinite(block).all(1))
                raise InputError(f"The model gives NaN or infinity at {place / rate:.3f} s, so {path} was not written.")
            length, channels, peak = length + len(block), block.shape[1], max(peak, float(abs(block).max(initial=0)))
            spool.write(block.astype(np.float32).tobytes())
        kind = "RF64" if kind == "WAV" and length * channels > _MOST_WAV_SAMPLES else kind
        is_widened = peak > 1 and encoding != "FLOAT"
        if peak > 1 and not soundfile.check_format(kind, "FLOAT"):
            raise InputError(
                f"The output reaches {peak:.3g} times full scale, so a {path.suffix} file would clip it. "
                "Write a .wav file, which can hold that."
            )
        is_kept = encoding in _LOSSLESS and soundfile.check_format(kind, encoding)
        subtype = "FLOAT" if peak > 1 else encoding if is_kept else None
        spool.seek(0)
        try:
            with soundfile.SoundFile(draft, "w", rate, channels, subtype, format=kind) as file:
                while chunk := spool.read(4 * channels * BLOCK):
                    file.write(np.frombuffer(chunk, np.float32).reshape(-1, channels))
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"Cannot write {path} at {rate} Hz, in {channels} channels: {error.error_string}"
            ) from error
    return Written(length, channels, peak, is_widened)
