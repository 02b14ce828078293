"""Draw the pictures of docs/tasks.md: python docs/pictures/draw.py YOLOX_NANO.onnx CLASSES.txt

The photographs are scikit-image's: Eileen Collins by NASA, in the public domain, and a cup of
coffee by Rachel Michetti, CC0. examples/train_with_pytorch.py draws training.png.
"""

import sys
from pathlib import Path

import numpy as np
import skimage.data
from matplotlib.figure import Figure

from opkernels import functional, ndimage, net


def save(name, panels):
    figure = Figure((9, 3.1), dpi=90, layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(picture, cmap="gray")
        axes.set_title(title), axes.set_axis_off()
    figure.savefig(Path(__file__).with_name(f"{name}.jpg"), bbox_inches="tight")


model, classes = sys.argv[1:]
portrait, coffee = skimage.data.astronaut(), skimage.data.coffee()
gray = functional.cvt_color(portrait, "RGB2GRAY")
save("filter", {
    "photo": portrait,
    "gaussian_blur": functional.gaussian_blur(portrait, (0, 0), 5),
    "sobel": np.abs(ndimage.sobel(gray, output=np.int16)).clip(0, 300),
})  # fmt: skip
frame = functional.cvt_color(coffee, "RGB2YUV_NV12", matrix="bt709")
rgb = functional.cvt_color(frame, "YUV2RGB_NV12", matrix="bt709")
save("decode", {"NV12: luma, and then chroma": frame, "rgb": rgb})
detector = net.Detector(model, labels=Path(classes).read_text("utf-8").splitlines())
save("detect", {"picture": coffee, "found.draw(picture)": detector(coffee).draw(coffee)})
