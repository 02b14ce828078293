"""The benchmarks time these networks: the zoo's, and two that no cost model was fitted to."""

from opkernels import net

# Each stage of MobileNetV2 is (expansion factor, output channels, blocks, first block's stride).
INVERTED = [
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
    (6, 320, 1, 1),
]  # fmt: skip


def mobilenet_v2():
    """Build MobileNetV2 (Sandler, Howard, Zhu, Zhmoginov and Chen, 2018): 224×224, 1000 classes."""
    builder = net.Builder("mobilenet_v2")

    def conv(x, name, channels, size=1, gain=1, **settings):
        x = x.conv(name, channels, size, padding=size // 2, bias=False, **settings)
        return x.batch_norm(gain=gain)

    x = conv(builder.input("data", (None, 3, 224, 224)), "conv1", 32, 3, stride=2).clip(0, 6)
    for stage, (expansion, channels, blocks, stride) in enumerate(INVERTED, 1):
        for block in range(blocks):
            name, wide = f"{stage}.{block}", expansion * x.shape[1]
            y = conv(x, f"{name}.expand", wide).clip(0, 6) if expansion > 1 else x
            y = conv(y, f"{name}.depthwise", wide, 3, stride=1 if block else stride, groups=wide)
            y = conv(y.clip(0, 6), f"{name}.project", channels, gain=0.3 if block else 0.7)
            x = y + x if block else y
    x = conv(x, "conv2", 1280).clip(0, 6).global_average_pool()
    return builder.graph(x.dense("logits", 1000).softmax("prob"))


def unet():
    """Build a U-Net for 256×256 images and 2 classes.

    It follows Ronneberger, Fischer and Brox, 2015, but is padded and has half the channels.
    """
    builder = net.Builder("unet")

    def twice(x, name, channels):
        for i in 1, 2:
            x = x.conv(f"{name}.conv{i}", channels, 3, padding=1, bias=False).batch_norm().relu()
        return x

    x, skips = builder.input("data", (None, 3, 256, 256)), []
    for level in range(4):
        skips.append(twice(x, f"down{level}", 32 << level))
        x = skips[-1].max_pool(2)
    x = twice(x, "bottom", 512)
    for level in reversed(range(4)):
        x = x.conv_transpose(f"up{level}", 32 << level, 2, stride=2).concat(skips[level])
        x = twice(x, f"up{level}", 32 << level)
    return builder.graph(x.conv("logits", 2))


HELD_OUT = {"mobilenet_v2": mobilenet_v2, "unet": unet}
NETWORKS = {name: getattr(net.zoo, name) for name in net.zoo.__all__} | HELD_OUT
