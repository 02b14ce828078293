"""This module reads and writes picture files."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from opkernels._core.files import replacing


def read_picture(path: Path) -> np.ndarray:
    """Read a picture as an (H, W, 3) array of RGB bytes, with its EXIF orientation applied."""
    try:
        with Image.open(path) as image:
            # An MPO file is one photograph, and its other frames are previews.
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise ValueError(f"{path} holds {image.n_frames} pictures; give one in each file")  # type: ignore[attr-defined]
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip 16-bit samples, not scale them.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            elif upright.mode in ("I", "F"):
                raise ValueError(
                    f"{path} has 32-bit samples, whose range is unknown; save it in 8 or 16 bits"
                )
            return np.asarray(upright.convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"cannot read {path} as a picture: {getattr(error, 'strerror', None) or error}"
        ) from error


def picture_format(path: Path) -> str | None:
    """Return the name of the format that Pillow writes for this suffix, or None if it has none."""
    name = Image.registered_extensions().get(path.suffix.lower())
    return name if name in Image.SAVE else None


def write_picture(path: Path, pixels: np.ndarray) -> None:
    with replacing(path) as file:
        Image.fromarray(pixels).save(file, picture_format(path))


def check_distinct(output: Path, inputs: list[Path]) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is an input, and would be overwritten")
