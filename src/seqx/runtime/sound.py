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
_NOT_WRITTEN = (".opus", ".m4a", ".aac", ".wma", ".webm", ".mp4")
_LOSSLESS = ("PCM_16", "PCM_24", "PCM_32", "FLOAT")
_MOST_WAV_SAMPLES = 2**30 - 2**10  # of four bytes each; its header counts in 32 bits
_EXCERPTS = 12


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in (*_FORMATS, *_NOT_WRITTEN)


def _soundfile() -> Any:
    try:
        import soundfile
    except (ImportError, OSError) as error:  # the second, if it finds no libsndfile
        raise InputError(f"Sound files need the soundfile package: pip install soundfile. ({error})") from error
    return soundfile


class Recording:
    """A sound file, which is read through once to be measured. Samples come as float32, with full scale at 1."""

    def __init__(self, path: Path) -> None:
        self.path, self.length, self.peak = path, 0, 0.0
        with self._opened() as file:
            self.rate, self.channels, self.encoding = file.samplerate, file.channels, file.subtype
        for block in self.blocks():  # a header's length may be missing, or a guess
            if (place := _first_not_finite(block)) is not None:
                raise InputError(f"{path} holds NaN or infinity at {(self.length + place) / self.rate:.3f} s.")
            self.length, self.peak = self.length + len(block), max(self.peak, float(abs(block).max()))
        if not self.length:
            raise InputError(f"{path} holds no samples, or its header says so.")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        soundfile = _soundfile()

        class InOrder(soundfile.SoundFile):  # type: ignore[name-defined]
            def seekable(self) -> bool:
                """Or soundfile would seek after each read, which disturbs an MP3 decoder."""
                return False

        try:
            self.path.open("rb").close()  # libsndfile does not say why it cannot open a file
            with InOrder(self.path) as file:
                yield file
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{self.path} is damaged, or not a sound file that can be read: {error.error_string}\n"
                f"To convert another format: ffmpeg -i {self.path.name} converted.wav"
            ) from error

    def blocks(self, size: int = BLOCK) -> Iterator[np.ndarray]:
        """Each is [samples, channels]."""
        with self._opened() as file:
            while len(block := file.read(size, "float32", always_2d=True)):
                yield block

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


def _first_not_finite(block: np.ndarray) -> int | None:
    return None if np.isfinite(block).all() else int(np.argmin(np.isfinite(block).all(1)))


def excerpts(path: Path, manifest: Manifest) -> np.ndarray:
    """The model's input, with a few stretches from all over a recording as its rows."""
    layout, recording = input_layout(manifest), Recording(path)
    recording.require_rate(manifest.sample_rate)
    count = manifest.fitted_batch(_EXCERPTS) if BATCH in layout.shape else 1
    size = manifest.fitted_length(min(BLOCK * _EXCERPTS // count, recording.length // min(count, 3)))
    whole = recording.length // size
    if min(count, whole) < 2 and min(size, recording.length) < 2 * manifest.fitted_length(1):
        raise InputError(f"{path} is too short to calibrate on one part of it and measure on another.")
    chosen = set(np.linspace(0, whole - 1, min(count, whole)).astype(int).tolist())
    blocks = (block for place, block in enumerate(recording.blocks(size)) if place in chosen)
    return layout.arranged(np.concatenate([recording.rows(block, layout, manifest.max_batch) for block in blocks]))


class Written(NamedTuple):
    length: int
    channels: int
    peak: float
    is_widened: bool  # to floats, since whole numbers would have clipped


def write_sound(path: Path, blocks: Iterable[np.ndarray], rate: int, encoding: str = "PCM_16") -> Written:
    """From blocks of [samples, channels]. They wait on disk until their peak is known, so that nothing is clipped."""
    soundfile, kind = _soundfile(), _FORMATS.get(path.suffix.lower())
    if kind is None:
        raise InputError(f"seqx writes sound as {', '.join(_FORMATS)}, and not as {path.suffix}.")
    with replacing(path) as draft, tempfile.TemporaryFile(dir=draft.parent) as spool:
        length, channels, peak = 0, 1, 0.0
        for block in blocks:
            if (place := _first_not_finite(block)) is not None:
                raise InputError(f"The model gives NaN or infinity at {(length + place) / rate:.3f} s.")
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
