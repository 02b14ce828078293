"""This module translates timm's and Transformers' preprocessing into `preprocess.Param` arguments.

A key that is absent or null has its library's default, except that a null switch is off. A value
that we cannot honour is refused by the name of its key.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from opkernels._core.errors import ModelError

Config = Mapping[str, Any]
_TIMM_FITS = {"center": "resize_crop", "squash": "stretch_crop", "border": "letterbox_crop"}
_TIMM_METHODS = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
_PILLOW_METHODS = {0: "nearest", 2: "linear", 3: "cubic"}
_CONVNEXT = [
    f"ConvNext{kind}"
    for kind in ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
]


def of_timm(given: Config) -> dict[str, Any]:
    """Match the evaluation transform that timm makes from a `pretrained_cfg`."""
    shape = given["input_size"]
    if not (isinstance(shape, list) and len(shape) == 3 and all(map(_is_side, shape))):
        raise _refusal("input_size", shape, "[channels, height, width]")
    _choice(given, "crop_border_pixels", 0, [0])
    fit = _TIMM_FITS[_choice(given, "crop_mode", "center", [*_TIMM_FITS])]
    mean = _levels(given, "mean", (0.485, 0.456, 0.406))
    return {
        "size": tuple(shape[1:]),
        "fit": fit,
        "crop_fraction": _crop_fraction(given),
        **({"fill": tuple(round(255 * v) for v in mean)} if fit == "letterbox_crop" else {}),
        "method": _TIMM_METHODS[_choice(given, "interpolation", "bicubic", [*_TIMM_METHODS])],
        "antialias": True,
        "scale": 1 / 255,
        "mean": mean,
        "std": _levels(given, "std", (0.229, 0.224, 0.225)),
    }


def of_transformers(given: Config) -> dict[str, Any]:
    """Match Transformers' ConvNext processor, which crops below 384 pixels and else stretches."""
    kind = "image_processor_type" if given.get("image_processor_type") else "feature_extractor_type"
    _choice(given, kind, _CONVNEXT[0], _CONVNEXT)
    if not _is_on(given, "do_resize"):
        raise _refusal("do_resize", given["do_resize"], "true")
    wanted = 'a number of pixels, or {"shortest_edge": pixels}'
    side = _shortest_edge(_value(given, "size", 384, wanted, lambda v: _is_side(_shortest_edge(v))))
    # A further crop or pad is harmless only if it is to the size that the picture already has.
    for step, key in ("do_center_crop", "crop_size"), ("do_pad", "pad_size"):
        same = (None, side, [side, side], {"height": side, "width": side})
        if given.get(step) and given.get(key) not in same:
            raise _refusal(key, given[key], f'{side}, like "size", since "{step}" is set')
    settings: dict[str, Any] = {"size": (side, side)}
    if side < 384:
        fraction = _crop_fraction(given)
        settings |= {"fit": "resize_crop", "crop_fraction": fraction, "crop_rounding": "floor"}
    method = _PILLOW_METHODS[_choice(given, "resample", 3, [*_PILLOW_METHODS])]
    settings |= {"method": method, "antialias": True, "scale": 1}
    if _is_on(given, "do_rescale"):
        settings["scale"] = _value(given, "rescale_factor", 1 / 255, "a number", _is_number)
    if _is_on(given, "do_normalize"):
        settings |= {name: _levels(given, f"image_{name}", (0.5,) * 3) for name in ("mean", "std")}
    return settings


def _value(given: Config, key: str, default: Any, wanted: str, fits: Callable[[Any], bool]) -> Any:
    if (value := given.get(key)) is None:
        return default
    if not fits(value):
        raise _refusal(key, value, wanted)
    return value


def _refusal(key: str, value: Any, wanted: str) -> ModelError:
    return ModelError(f'its "{key}" must be {wanted}, not {json.dumps(value):.60}')


def _choice(given: Config, key: str, default: Any, choices: list[Any]) -> Any:
    return _value(given, key, default, " or ".join(map(json.dumps, choices)), choices.__contains__)


def _is_on(given: Config, key: str) -> bool:
    return key not in given or _choice(given, key, False, [True, False])


def _crop_fraction(given: Config) -> float:
    wanted = "a number above 0 and at most 1"
    return _value(given, "crop_pct", 0.875, wanted, lambda v: _is_number(v) and 0 < v <= 1)


def _levels(given: Config, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    def fits(value: Any) -> bool:
        return len(_listed(value)) in (1, 3) and all(map(_is_number, _listed(value)))

    return tuple(_listed(_value(given, key, list(default), "one number or three", fits)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _shortest_edge(size: Any) -> Any:
    return size.get("shortest_edge") if isinstance(size, dict) else size


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38


def _is_side(value: Any) -> bool:
    return type(value) is int and value > 0
