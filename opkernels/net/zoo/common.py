"""What the zoo's networks share."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None


def centre_crop(size: int, **levels: Any) -> dict[str, Any]:
    """Of a picture that is scaled to 256 pixels, as ImageNet's networks were tested."""
    return {
        "size": (size, size),
        "fit": "crop",
        "crop_fraction": size / 256,
        "antialias": True,
        **levels,
    }


def caffe_input(size: int, mean: tuple[float, ...] = (104, 117, 123)) -> dict[str, Any]:
    return centre_crop(size, order="BGR", mean=mean)
