"""These suites say what the scoreboard runs on each sort of device, as `pytest` options."""

from typing import NamedTuple


class Suite(NamedTuple):
    title: str
    about: str
    file: str
    runs: dict  # option strings, by sort of device: "cpu", "cuda", "opencl cpu" or "opencl gpu"
    roof: str = ""  # the limit that a row's rate is shown as a percentage of: "peak" or "copy"
    means: bool = True  # whether the page gives each group's means
    listed: bool = False  # whether the page lists each row


def everywhere(cpu="", gpu=""):
    return {"cpu": [cpu], "opencl cpu": [cpu], "cuda": [gpu], "opencl gpu": [gpu]}


CONV2D = "test_conv2d.py::test_conv2d"
SUITES = {
    "today": Suite(
        "Today's networks",
        "As timm and Ultralytics export them, from the NCHW input to the results. The detectors"
        " take 640×640, and the others 224×224. This suite needs `timm` and `ultralytics`.",
        "test_today.py",
        {"cpu": [""], "cuda": [""]},
        listed=True,
    ),
    "quantised": Suite(
        "Quantised networks",
        "ONNX Runtime's quantiser made the QDQ files, which take and give float32. They need `timm`"
        " and `ultralytics`, and the TFLite files need the [models' folder](testing.md).",
        "test_quantised.py",
        {"cpu": [""], "cuda": [""]},
        listed=True,
    ),
    "networks": Suite(
        "Networks",
        "From the input in the file's layout to the result. No cost model was fitted to"
        " `mobilenet_v2` or `unet`. Dense layers skip the weights of inputs that are zero, so at"
        " batch 1 AlexNet's and VGG16's times depend a little on the data.",
        "test_net.py",
        everywhere(),
        listed=True,
    ),
    "trained": Suite(
        "Trained Caffe and TensorFlow models",
        "These need the [models' folder](testing.md), and OpenCV 4's folder in"
        " `OPKERNELS_TEST_OPENCV4`.",
        "test_frameworks.py",
        {"cpu": [""]},
    ),
    "convolution": Suite(
        "Convolution",
        "`conv2d`, untuned, with a bias and ReLU, on the layers of `bench/conv_layers.csv`. It is"
        " NHWC unless it says otherwise. The held-out layers are MobileNetV2's and a U-Net's."
        " They test the cost models, which are not fitted to them. The exception is one AVX-512"
        " coefficient, which was adjusted after `unet/logits` showed it to be too low.",
        CONV2D,
        {
            "cpu": [
                "--dtype float32",
                "--dtype bfloat16,uint8",
                "--dtype float16 --net resnet50",
                "--dtype float32 --layout NCHW --net resnet50 --no-peers",
            ],
            "opencl cpu": ["--dtype float32 --no-peers --net resnet50,mobilenet_v2,unet"],
            "cuda": [
                "--dtype float16 --batch 1,8,64",
                "--dtype float32 --batch 8 --net resnet50,vgg16",
                "--dtype float32 --batch 8 --net resnet50,vgg16 --precision fast",
                "--dtype uint8 --batch 8 --net vgg16",
            ],
            "opencl gpu": [
                "--dtype float32 --batch 8 --net resnet50,vgg16",
                "--dtype float32 --batch 8 --suite held_out",
            ],
        },
        roof="peak",
    ),
    "activations": Suite(
        "Fused SiLU",
        "YOLOv8n's distinct layers at 640×640, with a fused SiLU beside the same with ReLU.",
        "test_variants.py::test_silu",
        {"cpu": [""], "cuda": ["--dtype float16 --batch 1,32"]},
    ),
    "bfloat16": Suite(
        "bfloat16",
        "The layers of ResNet-50 and MobileNetV2, in bfloat16 beside float16.",
        "test_variants.py::test_bfloat16",
        {"cpu": ["--net resnet50,mobilenet_v2"], "cuda": ["--net resnet50,mobilenet_v2 --batch 8"]},
    ),
    "choices": Suite(
        "The cost models",
        "The best kernel that the tuner finds, beside the one that `conv2d` chooses untuned, on the"
        " held-out layers. At 1.00× tuning gains nothing.",
        CONV2D,
        {
            sort: [f"--suite held_out --no-peers --best-kernel {options}"]
            for sort, options in {
                "cpu": "--dtype float32",
                "opencl cpu": "--dtype float32",
                "cuda": "--dtype float16 --batch 8",
                "opencl gpu": "--dtype float32 --batch 8",
            }.items()
        },
    ),
    "ranks": Suite(
        "1-D, 3-D and large depthwise layers",
        "With no bias or activation. The peer runs in its faster layout, and float32 without TF32.",
        "test_ranks.py",
        {"cpu": [""], "cuda": [""]},
    ),
    "gradients": Suite(
        "Training",
        "A layer's time is that of its forward pass and both gradients, through autograd. The"
        " layers from the table in `bench/conv_layers.csv` run at batch 32. Ours is channels-last,"
        " and the peer runs in its faster layout, with no TF32. A training step uses autocast to"
        " bfloat16, channels-last, and SGD.",
        "test_gradients.py",
        {"cpu": [""], "cuda": [""]},
    ),
    "image_filters": Suite(
        "The filters of OpenCV and SciPy",
        "The peer is the function of the same name in OpenCV, in SciPy or, on CUDA, in"
        " `cupyx.scipy`. `scipy.ndimage` uses one thread.",
        "test_image_filters.py",
        {"cpu": [""], "cuda": [""]},
    ),
    "filters": Suite(
        "Large filters",
        "One image and one kernel. The peers are `scipy.signal.fftconvolve`, `cv2.filter2D` and"
        " `cupyx.scipy.signal.fftconvolve`.",
        "test_filter.py::test_filter",
        everywhere("-k 2048", "-k 4096"),
    ),
    "photographs": Suite(
        "Guarded filters",
        "Filters of 15×15 to 63×63 on enlarged photographs from scikit-image, [as accurate as a"
        ' direct sum](filters.md#accuracy), beside the same with `method="fft"`.',
        "test_filter.py::test_photograph",
        everywhere("-k 2048", "-k 4096"),
    ),
    "colour": Suite(
        "Colour conversion",
        "Rates count the bytes read and written. On a CPU the frames are small (500×512, or a"
        " 480×512 buffer of 4:2:0), 1080p and 4K, and on a GPU they are 4K. NPP, NVIDIA's"
        " image library, and libyuv, which uses one thread, are timed where they are installed.",
        "test_cvt_color.py",
        everywhere("--batch 1", "--batch 4 -k 4K"),
        roof="copy",
    ),
    "warps": Suite(
        "Warps",
        "Frames are rotated by 15 degrees and enlarged by a tenth, or a map undoes a lens's"
        " distortion. On a CPU they are 1080p and 4K, and on a GPU they are 4K.",
        "test_warp.py",
        {"cpu": [""], "opencl cpu": ["-k 1080p"], "cuda": ["--batch 4 -k 4K"]},
    ),
    "resampling": Suite(
        "Preprocessing and resizing",
        "The peer of `preprocess` is OpenCV's `cvtColor` and `blobFromImage`. Pillow uses one"
        " core.",
        "test_resample.py",
        {"cpu": [""], "opencl cpu": [""], "cuda": ["--batch 4"]},
    ),
    "starting": Suite(
        "Starting and calling",
        "What a program waits for besides kernels. YOLOv8n needs `ultralytics`, and is timed from"
        " after NumPy's import.",
        "test_start.py",
        {"cpu": [""]},
        means=False,
        listed=True,
    ),
    "shapes": Suite(
        "New shapes",
        "Medians over 100 input sizes. This suite needs the models in `rapidocr-onnxruntime`.",
        "test_shapes.py",
        {"cpu": [""], "opencl cpu": [""], "cuda": [""]},
        means=False,
        listed=True,
    ),
    "host": Suite(
        "The host's share of a CUDA call",
        "A repeated call on CuPy arrays or on tensors, beside PyTorch's `conv2d`, and a network"
        " that is given float32 host arrays.",
        "test_host.py",
        {"cuda": [""]},
        means=False,
        listed=True,
    ),
    "sizes": Suite(
        "Installed sizes",
        "Each size includes the dependencies.",
        "test_size.py",
        {"cpu": [""]},
        means=False,
        listed=True,
    ),
}
