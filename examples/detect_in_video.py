"""Draw the objects that a YOLO model finds in a video.

pip install "opkernels[video]"
python examples/detect_in_video.py yolo11n.onnx clip.mp4 boxes.mp4 [DEVICE]
"""

import sys

import av

from opkernels import net

if len(sys.argv) not in (4, 5):
    sys.exit(__doc__)
model, source, target, *device = sys.argv[1:]
detector = net.Detector(model, *device)

# The mode "x" refuses to overwrite a file.
with av.open(source) as clip, open(target, "xb") as file, av.open(file, "w") as drawn:
    video = clip.streams.video[0]
    size = {"width": video.codec_context.width, "height": video.codec_context.height}
    stream = drawn.add_stream("h264", video.guessed_rate, **size)
    for frame in clip.decode(video):
        picture = frame.to_ndarray(format="rgb24")
        boxed = detector(picture).draw(picture)
        drawn.mux(stream.encode(av.VideoFrame.from_ndarray(boxed, format="rgb24")))
    drawn.mux(stream.encode())
