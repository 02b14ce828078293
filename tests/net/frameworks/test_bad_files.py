import gzip
import os
import re
import struct
import sys

import numpy as np
import pytest

from opkernels import ModelError, net
from tests.net.caps import capped
from tests.net.frameworks import networks
from tests.net.frameworks.writers import Caffe, Module, Raw, TensorFlow, message, torch7

SOUND = {
    "prototxt": lambda folder: networks.caffe_upscaler().save(folder),
    "caffemodel": lambda folder: networks.caffe_upscaler().save(folder)[::-1],
    "pb": lambda folder: networks.mobilenet().save(folder),
    "t7": lambda folder: networks.torch_classifier().save(folder),
}
FOREIGN = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "is empty": b"",
    "web page": b"\n<!DOCTYPE html><html>Not found</html>",
    "zip file": b"PK\x03\x04" + bytes(40),
    "gzip": gzip.compress(b"model"),
    "HDF5": b"\x89HDF" + bytes(40),
    "in ASCII": b"4\n1\n3\nV 1\n13\nnn.Sequential\n",
    "SavedModel": message((1, 1), (2, bytes(40))),
    "as text": b'node {\n  name: "input"\n  op: "Placeholder"\n}\n',
}


def refused(files, cause, **options):
    with pytest.raises(ModelError, match=cause) as caught:
        net.load(files, **options)
    assert files[0].name in str(caught.value)


@pytest.mark.parametrize("kind", SOUND)
@pytest.mark.parametrize("cause", FOREIGN)
def test_other_kinds_of_file(kind, cause, tmp_path):
    files = SOUND[kind](tmp_path)
    files[0].write_bytes(FOREIGN[cause])
    refused(files, cause)


@pytest.mark.parametrize(("kind", "other"), [(a, b) for a in SOUND for b in SOUND if a != b])
def test_a_file_under_the_wrong_suffix(kind, other, tmp_path):
    content, files = SOUND[other](tmp_path)[0].read_bytes(), SOUND[kind](tmp_path)
    files[0].write_bytes(content)
    refused(files, "it looks like")


@pytest.mark.parametrize("kind", SOUND)
def test_a_file_that_is_cut_short(kind, tmp_path):
    files = SOUND[kind](tmp_path)
    content = files[0].read_bytes()
    # Within a word, since a cut between two layers leaves a sound, shorter network.
    words = [word.start() + 2 for word in re.finditer(rb"[a-zA-Z]{6,}", content)]
    for size in words[len(words) // 3], words[len(words) // 2], len(content) - 3:
        files[0].write_bytes(content[:size])
        refused(files, "cut short")


def test_files_that_do_not_go_together(tmp_path):
    text, weights = networks.caffe_upscaler().save(tmp_path)
    refused([weights], "give its prototxt too")
    refused([text, text], "a prototxt and its caffemodel")
    refused([text, *networks.mobilenet().save(tmp_path)], "and a frozen TensorFlow graph")
    with pytest.raises(FileNotFoundError, match=r"absent\.caffemodel"):
        net.load(text, tmp_path / "absent.caffemodel")
    sound = text.read_text()
    for old, new, cause in [
        ("num_output: 6", "num_output: 5", r"layer a: .* \(5, 3, 3, 3\).* has \(6, 3, 3, 3\)"),
        ('name: "up"', 'name: "upper"', "layer upper: the caffemodel has no weights"),
        ("bias_term: false", "", "only 1 of its blobs"),
        ("bias_term: true", "", "1 more blobs"),
    ]:
        text.write_text(sound.replace(old, new))
        refused([weights, text], cause)


def caffe(*layer, shape=(1, 3, 8, 8), **links):
    return Caffe(*shape).layer(*layer, **links)


CAFFE = {
    "a cycle": caffe("ReLU", bottom="b", top="a").layer("ReLU", top="b"),
    "nothing makes": caffe("ReLU", bottom="b"),
    "two of its layers make": caffe("ReLU", top="a").layer("TanH", bottom="data", top="a"),
    "layer pooling0: pooling_param has the unknown setting kernal_size": caffe(
        "Pooling", "pooling_param { kernal_size: 2 }"
    ),
    "depth of 101, and the limit is 100": caffe("ReLU", "a {" * 5000 + "}" * 5000),
    "weights to 768,000,000,000": caffe(
        "InnerProduct", "inner_product_param { num_output: 4000000000 }"
    ),
    "values number": caffe("ReLU", shape=(1, 2**20, 2**10, 2**10)),
    "side of 1,000,000": caffe(
        "Pooling", "pooling_param { kernel_size: 99 }", shape=(1, 1, 10**6, 100)
    ),
    "border is 2,000,000,000": caffe("Pooling", "pooling_param { kernel_size: 2 pad: 2000000000 }"),
    "is 2,000, and": caffe("Tile", "tile_param { tiles: 2000 }"),
    "must be positive": caffe("Convolution", "convolution_param { num_output: 1 }"),
    "4 channels of 3 in 2 groups": caffe(
        "Convolution", "convolution_param { num_output: 4 kernel_size: 1 group: 2 }"
    ),
    "at least as large as the window": caffe("Pooling", "pooling_param { kernel_size: 12 }"),
    "cannot cut": caffe("Crop", "crop_param { offset: 1 }", bottom="data data"),
    "do not divide 3": caffe("Slice", top="a b"),
    "has 2 tops": caffe("ReLU", top="a b"),
    "give that in `inputs`": caffe("PReLU", shape=()),
}


@pytest.mark.parametrize("cause", CAFFE)
def test_bad_definitions(cause, tmp_path):
    refused(CAFFE[cause].save(tmp_path)[:1], cause, seed=0)


def splat(g, *shape, content=()):
    sizes = message((2, [message((1, size)) for size in shape]))
    return g.node("Const", value=message((8, message((1, 1), (2, sizes), (4, [*content])))))


TENSORFLOW = {
    "form a cycle": lambda g: g.Add(g.x, g.Relu("sum"), name="sum"),
    "nothing makes 'absent'": lambda g: g.Add(g.x, "absent"),
    "same name": lambda g: g.Relu(g.Relu(g.x, name="a"), name="a"),
    "not frozen": lambda g: g.Add(g.x, g.VariableV2()),
    "lacks: Merge .* NextIteration": lambda g: g.Relu(g.Merge(g.x, g.NextIteration("m"), name="m")),
    "weights to 1,000,000,000,000": lambda g: g.Add(g.x, splat(g, 10**6, 10**6)),
    "weights to 10,000,200,000": lambda g: g.Add(g.x, g.Add(splat(g, 10**5, 1), splat(g, 10**5))),
    "2 values for a tensor of shape": lambda g: g.Add(g.x, splat(g, 3, content=[bytes(8)])),
    "outputs number": lambda g: g.Split(0, g.x, num_split=2**40),
    "side of 1,000,000,000": lambda g: g.ResizeBilinear(g.x, [10**9, 1]),
    "number 4,000, and": lambda g: g.Unpack(g.x, num=4000),
    "do not divide 3": lambda g: g.Split(3, g.x, num_split=2),
    "borders .* do not fit": lambda g: g.MirrorPad(g.x, [[1, 1024]] * 4, mode="REFLECT"),
    r"borders \[\[1, 1\]\] do not": lambda g: g.Pad(g.x, [1, 1]),
    "only to numbers": lambda g: g.Add(g.x, g.Cast(0.5, DstT=np.bool_)),
    "must be a constant": lambda g: g.Conv2D(g.x, g.x),
    "no attribute padding": lambda g: g.MaxPool(g.x),
    "is_training": lambda g: g.FusedBatchNorm(g.x, *[[1.0] * 3] * 4, is_training=True),
    "not made at inference": lambda g: g.Relu(
        g.FusedBatchNorm(g.x, *[[1.0] * 3] * 4, is_training=False) + ":1"
    ),
    "is_training is true, as it is by default": lambda g: g.FusedBatchNorm(g.x, *[[1.0] * 3] * 4),
}


@pytest.mark.parametrize("cause", TENSORFLOW)
def test_bad_graphs(cause, tmp_path):
    TENSORFLOW[cause](g := TensorFlow(1, 8, 8, 3))
    refused(g.save(tmp_path), cause)


def nested(depth, copies=1, kind="Sequential"):
    module = Module("Identity")
    for _ in range(depth):
        module = Module(kind, *[module] * copies)
    return module


def cyclic():
    module = nested(1)
    module.fields["modules"].append(module)
    return module


def view(size, step):
    kind = struct.pack("<iii17s", 4, 900, 17, b"torch.FloatTensor")
    storage = struct.pack("<iii18sqf", 4, 901, 18, b"torch.FloatStorage", 1, 1)
    return Module(
        "Linear", weight=Raw(kind + struct.pack("<i5q", 2, size, 1, step, 1, 1) + storage)
    )


TORCH = {
    "form a cycle": cyclic(),
    "nesting reaches a depth": Raw(
        b"".join(struct.pack("<iiii", 3, i, 1, 0) for i in range(1, 9999))
    ),
    "layers reaches 100,001": nested(40, 2, "ConcatTable"),
    "one of its tables": Module(
        "Sequential", *[nested(1, 2, "ConcatTable")] * 60, Module("CAddTable")
    ),
    "leaves its storage": view(2, 1),
    "weights to 1,099,511,627,776": view(2**40, 0),
    "only a tensor": np.ones(3, np.float32),
    "no single network": {"weights": np.ones(3, np.float32)},
    "no SpatialMaxPooling before it": Module("SpatialMaxUnpooling", pooling=networks.max_pooling()),
    "weight must have shape": networks.conv(3, 4, weight=np.ones(5, np.float32)),
    "lacks: gModule": Module("gModule", Module("ReLU")),
}


@pytest.mark.parametrize("cause", TORCH)
def test_bad_torch_files(cause, tmp_path):
    (file := tmp_path / "net.t7").write_bytes(torch7(TORCH[cause]))
    refused([file], cause)


def mutated(content, rng, is_text):
    """Random bytes mostly land in weights, so most changes are made near a name."""
    words = [m.span() for m in re.finditer(rb"[\w.-]+" if is_text else rb"[\w./]{4,}", content)]
    (start, end), other = (words[i] for i in rng.integers(len(words), size=2))
    extremes = [0, -1, 1, 2, 7, 1000, 40_000, 2**31 - 1, 2**32, -(2**40), 1e30, np.nan, np.inf]
    number, way = extremes[rng.integers(len(extremes))], rng.integers(6)
    if way == 0:
        new = content[slice(*other)]
        new = new if is_text else new.ljust(end - start, b"_")[: end - start]
    elif way == 1:
        start, end, new = (
            start,
            start + int(rng.integers(200)),
            content[other[0] :][: rng.integers(200)],
        )
    elif is_text:
        numbers = [m.span() for m in re.finditer(rb"(?<= )-?[\d.]+", content)]
        (start, end), new = numbers[rng.integers(len(numbers))], str(number).encode()
    elif way == 2:
        start, end, new = end + 4, end + 12, struct.pack("<d", number)  # a field of Torch7's
    else:
        start = end + int(rng.integers(40))
        end, new = start + 1, bytes([rng.choice([0, 1, 2, 127, 255, rng.integers(256)])])
    return content[:start] + new + content[end:]


SEEDS = {
    **SOUND,
    "old prototxt": lambda folder: networks.caffe_classifier(old=True).save(folder),
    "seeded prototxt": lambda folder: networks.caffe_upscaler().save(folder)[:1],
    "inception": lambda folder: networks.inception().save(folder),
    "resnet": lambda folder: networks.resnet_v2().save(folder),
    "enet": lambda folder: networks.enet().save(folder),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SEEDS)
def test_mutations_load_or_raise_a_model_error(name, rng, tmp_path):
    files, errors = SEEDS[name](tmp_path), []
    rounds = 3000 if os.environ.get("OPKERNELS_TEST_ALL") else 100
    sound, _ = files[0].read_bytes(), net.load(files, seed=0)
    with capped(1 << 30):
        for _ in range(rounds):
            content = sound
            for _ in range(rng.integers(1, 4)):
                content = mutated(content, rng, "prototxt" in name)
            files[0].write_bytes(content)
            try:
                net.load(files, seed=0)
            except ModelError as error:
                errors.append(str(error))
    assert rounds // 10 < len(errors) < rounds
    assert all(files[0].name in error for error in errors)
