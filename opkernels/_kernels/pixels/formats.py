"""This module defines the pixel formats: how samples are laid out in memory, and what they mean."""

from typing import NamedTuple

# Kernels have one reader and one writer for each layout, and identify it by these numbers.
PACKED = 0  # a pixel's channels are interleaved
PAIRS = 1  # 4:2:2: two pixels in four samples
SEMIPLANAR = 2  # 4:2:0: a plane of luma, and one of chroma pairs
PLANAR = 3  # 4:2:0: three planes


class Format(NamedTuple):
    """A format is a memory layout and the meaning of its channels.

    `channels` lists them in the order in which a reader yields them. Reordering is folded into the
    colour matrix, so it costs a kernel nothing. L is gray, and U and V are Cb and Cr.
    """

    name: str
    layout: int
    channels: str
    luma_at: int = 0  # in PAIRS, the index of luma within every two samples
    bits: int = 8  # per sample; more than 8 occupy the high bits of a uint16

    @property
    def subsampled(self) -> bool:
        return self.layout != PACKED

    @property
    def rows(self) -> int:
        """Return the number of luma rows that share one chroma row."""
        return 2 if self.layout in (SEMIPLANAR, PLANAR) else 1

    @property
    def row_samples(self) -> int:
        """Return the number of samples per pixel in the first plane."""
        return {PACKED: len(self.channels), PAIRS: 2}.get(self.layout, 1)

    @property
    def dtypes(self) -> tuple[str, ...]:
        if self.subsampled:
            return ("uint8",) if self.bits == 8 else ("uint16",)
        return "uint8", "float32"

    @property
    def model(self) -> str:
        return "YUV" if "Y" in self.channels else "GRAY" if self.channels == "L" else "RGB"


FORMATS = {
    f.name: f
    for f in (
        *(Format(name, PACKED, name) for name in ("RGB", "BGR", "RGBA", "BGRA", "YUV")),
        Format("GRAY", PACKED, "L"),
        Format("YCRCB", PACKED, "YVU"),
        Format("YUY2", PAIRS, "YUV"),
        Format("YVYU", PAIRS, "YVU"),
        Format("UYVY", PAIRS, "YUV", luma_at=1),
        Format("NV12", SEMIPLANAR, "YUV"),
        Format("NV21", SEMIPLANAR, "YVU"),
        Format("P010", SEMIPLANAR, "YUV", bits=10),
        Format("I420", PLANAR, "YUV"),
        Format("YV12", PLANAR, "YUV"),  # in a single array, the V plane precedes the U plane
    )
}
_ALIASES = {
    "YU12": "I420", "IYUV": "I420", "YUYV": "YUY2", "YUNV": "YUY2", "Y422": "UYVY", "UYNV": "UYVY",
    "YCR_CB": "YCRCB",
}  # fmt: skip


def find(name: str) -> Format | None:
    return FORMATS.get(_ALIASES.get(name.upper(), name.upper()))
