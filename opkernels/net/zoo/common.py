"""This module holds the helpers that the zoo's networks share."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None


def centre_crop(size: int, **settings: Any) -> dict[str, Any]:
    """Return ImageNet's evaluation preprocessing: scale to 256 pixels, then crop the centre."""
    return {
        "size": (size, size),
        "fit": "crop",
        "crop_fraction": size / 256,
        "antialias": True,
        **settings,
    }


def caffe_input(size: int, mean: tuple[float, ...] = (104, 117, 123)) -> dict[str, Any]:
    return centre_crop(size, order="BGR", mean=mean)
