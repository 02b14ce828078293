"""Classify a folder of images on a Dask cluster.

    pip install "dask[distributed]"
    python examples/classify_with_dask.py PHOTOS [--scheduler tcp://HOST:8786] [--device cuda]

Without a scheduler it starts a cluster on this machine. The workers need opkernels, but not the
folder or the model's files: images travel as bytes, and the graph travels once to each worker.
"""

import argparse
import io
import sys
import uuid
from pathlib import Path

import numpy as np
from dask.distributed import Client, get_worker
from PIL import Image, ImageOps

import opkernels
from opkernels import net, preprocess, softmax


def classify(content: bytes, graph: net.Graph, device: str, job: str) -> tuple[int, float]:
    """Classify one image on a worker, which compiles the model once, for its own hardware."""
    kept = vars(get_worker()).setdefault("opkernels_models", {})
    if job not in kept:
        kept[job] = net.compile(graph, device), preprocess.Param(**graph.preprocessing)
    model, prepare = kept[job]
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if picture.mode.startswith(("I", "F")):  # Converting these samples would clip them.
        raise OSError("it has more than 8 bits a sample")
    logits = model(preprocess.op(np.asarray(picture.convert("RGB")), prepare, device))
    scores = softmax.op(logits, softmax.Param())
    return int(scores.argmax()), float(scores.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a model that gives logits")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")

    graph, suffixes = net.load(options.model), Image.registered_extensions()
    paths = sorted(path for path in options.folder.iterdir() if path.suffix.lower() in suffixes)
    # Start one process per core, up to 8, and share the cores among the processes' kernel threads.
    cores = opkernels.get_num_threads()
    local = {"n_workers": min(cores, 8), "threads_per_worker": 1, "dashboard_address": None}
    with Client(options.scheduler) if options.scheduler else Client(**local) as client:
        if not options.scheduler:
            client.run(opkernels.set_num_threads, max(cores // 8, 1))
        shared = client.scatter(graph, broadcast=True, hash=False)
        settings = shared, options.device, uuid.uuid4().hex
        futures = [client.submit(classify, path.read_bytes(), *settings) for path in paths]
        for path, future in zip(paths, futures, strict=True):
            try:
                index, score = future.result()
            except OSError as error:
                print(f"{path.name}: cannot be read ({error})")
            else:
                print(
                    f"{path.name}: {graph.labels[index] if graph.labels else index} ({score:.2f})"
                )


if __name__ == "__main__":
    main()
