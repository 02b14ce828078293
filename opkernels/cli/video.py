"""This module reads and writes video files through PyAV, which is an optional dependency."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.files import replacing

# Each suffix that can be written has its container and its codec.
FORMATS = {
    ".mp4": ("mp4", "h264"),
    ".mkv": ("matroska", "h264"),
    ".mov": ("mov", "h264"),
    ".webm": ("webm", "vp9"),
}
_SPEEDS = {"h264": {"preset": "veryfast"}, "vp9": {"deadline": "realtime", "crf": "30", "b": "0"}}
_USUAL_RATE = Fraction(25)
_TICK = Fraction(1, 90_000)  # seconds
_BT601, _LIMITED = 6, 1  # These are FFmpeg's numbers for the matrix and the range that PyAV writes.


class Frame(NamedTuple):
    """A frame has upright RGB pixels, and its time in seconds from the first frame."""

    pixels: np.ndarray
    time: Fraction


class Video(NamedTuple):
    """This is an open video. `length` estimates its frames, and `aspect` is a pixel's shape."""

    frames: Iterator[Frame]
    length: int | None
    rate: Fraction
    aspect: Fraction | None


def _pyav(path: Path) -> Any:
    try:
        import av
    except ImportError as error:
        raise ValueError(
            f'{path} is a video, which needs PyAV: pip install "opkernels[video]"'
        ) from error
    return av


@contextlib.contextmanager
def _failing(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (_pyav(path).FFmpegError, OSError) as error:
        raise ValueError(f"cannot {action} {path} as a video: {error.strerror or error}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Video]:
    """Open a file's main video stream."""
    av = _pyav(path)
    with contextlib.ExitStack() as stack:
        with _failing("read", path):
            # The protocol keeps FFmpeg from taking a name with a colon for an address.
            container = stack.enter_context(av.open(f"file:{path}"))
            if (stream := container.streams.best("video")) is None:
                raise ValueError(f"cannot read {path} as a video: it has no video stream")
            if stream.codec_context is None:
                raise ValueError(f"cannot read {path} as a video: PyAV lacks its codec")
        rate = stream.guessed_rate or _USUAL_RATE
        length = stream.frames or round((container.duration or 0) * rate / av.time_base) or None
        yield Video(_frames(path, stream, rate), length, rate, stream.sample_aspect_ratio)


def _frames(path: Path, stream: Any, rate: Fraction) -> Iterator[Frame]:
    start, time, turn = None, None, np.eye(2, dtype=np.int32)
    with _failing("read", path):
        for frame in stream.container.decode(stream):
            stamp = None if frame.pts is None else frame.pts * stream.time_base
            if time is None:
                start, time = stamp, Fraction(0)
                if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
                    turn = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
            elif stamp is None or start is None or stamp - start <= time:
                time += 1 / rate  # A bare stream has no times, and joined clips repeat theirs.
            else:
                time = stamp - start
            yield Frame(_upright(frame.to_ndarray(format="rgb24"), turn), time)
    if time is None:
        raise ValueError(f"cannot read {path} as a video: it has no frames")


def _upright(pixels: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """Rotate and mirror a frame as a player does. A stored (x, y) is shown at (x, y) @ turn."""
    if abs(turn[0, 1]) > abs(turn[0, 0]):
        pixels, turn = pixels.swapaxes(0, 1), turn[::-1]
    return np.ascontiguousarray(
        pixels[:: -1 if turn[1, 1] < 0 else 1, :: -1 if turn[0, 0] < 0 else 1]
    )


@contextlib.contextmanager
def writing(path: Path, like: Video) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that adds a frame. The file is replaced only if the block succeeds."""
    av, (kind, codec) = _pyav(path), FORMATS[path.suffix.lower()]
    with replacing(path) as file, _failing("write", path), av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, like.rate, _SPEEDS[codec])
        encoder = stream.codec_context
        encoder.time_base, encoder.colorspace, encoder.color_range = _TICK, _BT601, _LIMITED
        if like.aspect:
            encoder.sample_aspect_ratio = like.aspect

        def add(frame: Frame) -> None:
            if not encoder.is_open:
                height, width = encoder.height, encoder.width = frame.pixels.shape[:2]
                encoder.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
            made = av.VideoFrame.from_ndarray(frame.pixels, "rgb24")
            made.pts, made.time_base = round(frame.time / _TICK), _TICK
            container.mux(stream.encode(made))

        yield add
        container.mux(stream.encode())
