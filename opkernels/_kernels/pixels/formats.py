"""Pixel formats: how samples lie in memory, and what they mean."""

from typing import NamedTuple

# The layouts. Kernels have one reader and one writer for each, and know them by these numbers.
PACKED = 0  # every channel of a pixel together
PAIRS = 1  # 4:2:2: two pixels in four samples
SEMIPLANAR = 2  # 4:2:0: a plane of luma, and one of chroma pairs
PLANAR = 3  # 4:2:0: three planes


class Format(NamedTuple):
    """`channels` are in the order that a reader yields them, so order costs a kernel nothing: it
    goes into the matrix. L is gray, and U and V are Cb and Cr."""

    name: str
    layout: int
    channels: str
    luma_at: int = 0  # which sample of each two is luma, in PAIRS
    bits: int = 8  # more than 8 stand at the top of a uint16

    @property
    def subsampled(self) -> bool:
        return self.layout != PACKED

    @property
    def rows(self) -> int:
        """How many rows share their chroma."""
        return 2 if self.layout in (SEMIPLANAR, PLANAR) else 1

    @property
    def row_samples(self) -> int:
        """Of a pixel, in the first plane."""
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
        Format("YV12", PLANAR, "YUV"),  # as one array, its V plane comes first
    )
}
_ALIASES = {
    "YU12": "I420", "IYUV": "I420", "YUYV": "YUY2", "YUNV": "YUY2", "Y422": "UYVY", "UYNV": "UYVY",
    "YCR_CB": "YCRCB",
}  # fmt: skip


def find(name: str) -> Format | None:
    return FORMATS.get(_ALIASES.get(name.upper(), name.upper()))
