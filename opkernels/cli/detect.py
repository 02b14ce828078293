"""Print or draw the objects that a YOLO model finds in pictures and videos.

  opkernels detect street.jpg photos/ --model yolo11n.onnx
  opkernels detect street.jpg --model yolox_nano.onnx --labels coco.txt --draw boxes.jpg
  opkernels detect clip.mp4 --model yolo26n.onnx --draw boxes.mp4 --json

Each line has a class's index, its score, the box as x0 y0 x1 y1 in the picture's pixels, and the
class's name. The head is recognised from the model, and sets the preprocessing. The input is
(pixel * scale - mean) / std. If you give any of --scale, --mean and --std, the ones that you leave
out default to 1, 0 and 1 respectively.
"""

import argparse
import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

from opkernels import net
from opkernels._core.integers import whole
from opkernels._core.param import fraction
from opkernels._runtime import discovery
from opkernels.cli import files, labels, messages, models, video
from opkernels.net.detection.heads import HEADS

Result = dict[str, Any]
Results = Generator[Result, None, None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="FILE", help="a picture, a video, or a folder")
    add("--model", required=True, metavar="FILE", help="a YOLO model")
    add("--labels", type=Path, metavar="FILE", help="class names: .json, .csv, or one per line")
    add("--draw", type=Path, metavar="PATH", help="draw the boxes into this file, or this folder")
    add("--json", action="store_true", help="print a list, with an object for each picture")
    add("--threshold", type=float, default=0.25, help="the score to exceed (default: 0.25)")
    add("--iou", type=float, help="the overlap that suppresses a box (default: the head's own)")
    add("--agnostic", action="store_true", help="let different classes suppress each other")
    add("--top", type=int, default=300, metavar="N", help="boxes in a picture (default: 300)")
    add("--head", type=str.lower, choices=HEADS, help="(default: recognised from the model)")
    models.add_arguments(parser)
    models.add_level_arguments(parser)
    add("--align", choices=("center", "top_left"), help="the picture's place in the letterbox")


def run(options: argparse.Namespace) -> int:
    """Detect in each file. An unreadable one is reported, and does not stop the others."""
    _check(options)
    paths = [
        path
        for given in options.inputs
        for path in files.listed(given, _is_picture_or_video, "pictures or videos")
    ]
    drawings = _drawings(paths, options)
    detector = _detector(options)
    for note in detector.notes:
        messages.note(note)
    if drawings[0]:
        _make_folder(drawings[0].parent)

    def detected(path: Path, drawing: Path | None) -> Results:
        yield from (_in_video if files.is_video(path) else _in_picture)(detector, path, drawing)

    return messages.report(map(detected, paths, drawings), _show, options.json)


def _check(options: argparse.Namespace) -> None:
    discovery.find(options.device)
    whole("--top", options.top, 1)
    fraction("--threshold", options.threshold)
    fraction("--iou", options.iou or 0)
    if not any(path.exists() for path in options.inputs):
        raise FileNotFoundError(f"there is no file {options.inputs[0]}")


def _is_picture_or_video(path: Path) -> bool:
    return files.kind_of(path) == files.PICTURE or files.is_video(path)


def _detector(options: argparse.Namespace) -> net.Detector:
    names = labels.read(options.labels) if options.labels else None
    given = {key: getattr(options, key) for key in ("order", "align") if getattr(options, key)}
    return net.Detector(
        models.graph_of(options), options.device, head=options.head, labels=names,
        threshold=options.threshold, iou=options.iou, agnostic=options.agnostic, top=options.top,
        size=models.size_of(options.size), preprocessing=given | models.given_levels(options),
        dtype=options.dtype, method=options.method,
    )  # fmt: skip


def _drawings(paths: list[Path], options: argparse.Namespace) -> list[Path] | list[None]:
    """Return the file that each input is drawn into. None of them is an input, or is used twice."""
    if (target := options.draw) is None:
        return [None] * len(paths)
    if target.is_dir() or not target.suffix:
        usual = (".mp4" if files.is_video(path) else ".png" for path in paths)
        drawings = [
            target / (path.name if _can_hold(path, path) else path.name + suffix)
            for path, suffix in zip(paths, usual, strict=True)
        ]
    elif len(paths) > 1:
        raise ValueError(f"there are {len(paths)} inputs, so --draw must be a folder, not {target}")
    elif _can_hold(target, paths[0]):
        drawings = [target]
    else:
        kind = ", ".join(video.FORMATS) if files.is_video(paths[0]) else ".jpg, .png or the like"
        raise ValueError(f"to draw {paths[0]}, --draw must be a folder or end in {kind}: {target}")
    sources: dict[str, Path] = {}
    for path, drawing in zip(paths, drawings, strict=True):
        # Some file systems ignore case.
        if (other := sources.setdefault(drawing.name.casefold(), path)) != path:
            raise ValueError(f"{other} and {path} would both be drawn into {drawing}")
    others = filter(None, (options.model, options.weights, options.labels))
    files.check_distinct(drawings, [*paths, *map(Path, others)])
    return drawings


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot make the folder {folder}: {error.strerror}") from error


def _can_hold(drawing: Path, source: Path) -> bool:
    if files.is_video(source):
        return drawing.suffix.lower() in video.FORMATS
    return files.picture_format(drawing) is not None


def _in_picture(detector: net.Detector, path: Path, drawing: Path | None) -> Results:
    found = detector(picture := files.read_picture(path))
    yield {"image": str(path), "detections": _entries(found)}
    if drawing:
        files.write_picture(drawing, found.draw(picture))


def _in_video(detector: net.Detector, path: Path, drawing: Path | None) -> Results:
    with contextlib.ExitStack() as stack:
        clip = stack.enter_context(video.reading(path))
        progress = stack.enter_context(messages.Progress(str(path), clip.length))
        if drawing:
            add = stack.enter_context(video.writing(drawing, clip))
        for number, frame in enumerate(clip.frames):
            found = detector(frame.pixels)
            if drawing:
                add(frame._replace(pixels=found.draw(frame.pixels)))
            progress.erase()
            when = {"frame": number, "time": round(float(frame.time), 6)}
            yield {"image": str(path), **when, "detections": _entries(found)}
            progress.advance()
    # Some containers end without an error if they are cut. A varying rate explains fewer frames.
    if max(number, round(frame.time * clip.rate)) + 2 < 0.9 * (clip.length or 0):
        messages.note(
            f"{path} may be cut short: it has {number + 1} frames, and states about {clip.length}"
        )


def _entries(found: net.Detections) -> list[Result]:
    boxes = found.boxes.astype(float).round(2).tolist()
    rows = zip(found.classes.tolist(), found.labels, found.scores, boxes, strict=True)
    return [
        {"index": index, "label": label, "score": float(str(score)), "box": box}
        for index, label, score, box in rows
    ]


def _show(result: Result) -> None:
    print(result["image"] + (f", frame {result['frame']}" if "frame" in result else ""))
    for entry in result["detections"]:
        box = " ".join(f"{value:7.1f}" for value in entry["box"])
        print(f"  {entry['index']:5}  {entry['score']:.4f} {box}  {entry['label'] or ''}".rstrip())
