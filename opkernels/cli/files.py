"""This module reads and writes picture files, and tells the kinds of file apart by their names."""

import os
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from opkernels._core.files import replacing

PICTURE, RAW = "a picture", "a raw file"
_SUFFIXES = {
    RAW: "yuv raw bin dat",
    PICTURE: "avif heic heif jxl exr pam dng",  # Pillow may lack these, and names the others.
    "a YUV4MPEG2 video": "y4m",
    "a video": "3gp asf avi flv ivf m2ts m4v mkv mov mp4 mpeg mpg mts mxf nut ogv ts webm wmv",
    "a compressed video": "264 265 266 av1 avc h264 h265 h266 hevc m2v mjpeg mjpg obu vp8 vp9 vvc",
    "an archive": "7z bz2 gz lz4 rar tar tgz xz zip zst",
    "an array file": "h5 hdf mat npy npz",
}
_KINDS = {f".{suffix}": kind for kind, names in _SUFFIXES.items() for suffix in names.split()}
# Pillow reports a damaged file with any of these.
_DAMAGE = (OSError, EOFError, ValueError, TypeError, SyntaxError, LookupError, struct.error)
_16_BITS = ("PNG", "PPM")  # Pillow may widen their 16-bit samples to 32 bits.
_REDUCED, _MASK = 1, 4  # These are bits of a TIFF page's NewSubfileType.


def kind_of(path: Path) -> str | None:
    """Return what the suffix says that a file is, such as "a video", or None if it is unknown."""
    suffix = path.suffix.lower()
    is_picture = Image.registered_extensions().get(suffix) in Image.OPEN
    return _KINDS.get(suffix, PICTURE if is_picture else None)


def is_video(path: Path) -> bool:
    return "video" in (kind_of(path) or "")


def listed(given: Path, wanted: Callable[[Path], bool], kinds: str) -> list[Path]:
    """Return the file itself, or the `wanted` files that lie directly in a folder."""
    if not given.is_dir():
        return [given]
    visible = (path for path in given.iterdir() if not (path.name.startswith(".") or path.is_dir()))
    if found := sorted(filter(wanted, visible)):
        return found
    raise ValueError(f"the folder {given} has no {kinds}; its subfolders are not searched")


def read_picture(path: Path) -> np.ndarray:
    """Read a picture as an (H, W, 3) array of RGB bytes, with its EXIF orientation applied."""
    try:
        # Given a name, Pillow maps the file into memory, and then garbles a rotated gray TIFF.
        with path.open("rb") as file, Image.open(file) as image:
            _seek_main_picture(image)
            return np.asarray(_upright_in_8_bits(image).convert("RGB"))
    except Image.UnidentifiedImageError as error:
        cause = "it is damaged, or Pillow lacks its format or its type of sample"
        if (kind := kind_of(path)) not in (None, PICTURE):
            cause = f"it is {kind}"
        raise ValueError(f"cannot read {path} as a picture: {cause}") from error
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        raise ValueError(
            f"cannot read {path} as a picture: {getattr(error, 'strerror', None) or error}"
        ) from error


def _seek_main_picture(image: Image.Image) -> None:
    # The other frames of an MPO file are previews, and those of a PSD file are layers.
    if image.format in ("MPO", "PSD"):
        return
    pages = list(range(getattr(image, "n_frames", 1)))
    if image.format == "TIFF":
        main = [page for page in pages if not _is_thumbnail_or_mask(image, page)]
        if not main and Tag.SubIFDs in image.getexif():
            raise ValueError("Pillow reads only its thumbnail; save its main picture as a PNG")
        pages = main or pages
    if len(pages) > 1:
        raise ValueError(f"it holds {len(pages)} pictures; give one in each file")
    if image.format == "TIFF":
        image.seek(pages[0])


def _is_thumbnail_or_mask(tiff: Image.Image, page: int) -> bool:
    tiff.seek(page)
    tags = tiff.getexif()
    return bool(tags.get(Tag.NewSubfileType, 0) & (_REDUCED | _MASK)) or (
        tags.get(Tag.SubfileType) == 2
    )


def _upright_in_8_bits(image: Image.Image) -> Image.Image:
    """Decode the picture, and refuse the samples that Pillow would misread."""
    tags = dict(getattr(image, "tag_v2", {}))  # Only a TIFF has them.
    bits = max(tags.get(Tag.BitsPerSample, (16,)))
    if 2 in tags.get(Tag.SampleFormat, ()):
        raise ValueError(f"it has signed {bits}-bit samples; save it with unsigned ones")
    in_planes = tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.Compression, 1) == 1
    if in_planes and bits != 8 and len(image.getbands()) > 1:
        raise ValueError(f"it has {bits}-bit samples in separate planes; save them interleaved")
    upright = ImageOps.exif_transpose(image)
    if not upright.mode.startswith(("I", "F")):
        return upright
    if image.format == "FITS":
        raise ValueError("it has FITS samples, whose range is unknown; save it as a PNG")
    if not (upright.mode.startswith("I;16") or (upright.mode == "I" and image.format in _16_BITS)):
        raise ValueError("it has 32-bit samples, whose range is unknown; save it in 8 or 16 bits")
    # Pillow would clip these samples instead of scaling them, and it ignores min-is-white.
    gray = (np.asarray(upright) >> (bits - 8)).astype(np.uint8)
    return Image.fromarray(~gray if tags.get(Tag.PhotometricInterpretation) == 0 else gray)


def picture_format(path: Path) -> str | None:
    """Return the name of the format that Pillow writes for this suffix, or None if it has none."""
    name = Image.registered_extensions().get(path.suffix.lower())
    return name if name in Image.SAVE else None


def write_picture(path: Path, pixels: np.ndarray) -> None:
    with replacing(path) as file:
        Image.fromarray(pixels).save(file, picture_format(path))


def check_distinct(outputs: list[Path], inputs: list[Path]) -> None:
    """Refuse to overwrite an input, by whatever name or link it is reached."""
    taken = {_identity(path) for path in inputs if path.exists()}
    for output in outputs:
        # A path such as new/../a.png leads to a file only once its folder is made.
        if (real := Path(os.path.realpath(output))).exists() and _identity(real) in taken:
            raise ValueError(f"{output} is an input, and would be overwritten")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
