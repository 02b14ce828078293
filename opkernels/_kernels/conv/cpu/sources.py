"""This helper finds a kernel's inputs in a source that may have a border and a third axis."""

from typing import Any

from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.jit import inline
from opkernels._kernels.conv.cpu.abi import Layer


def plane_finder(channels_last: bool) -> Any:
    @inline
    def find_plane(layer: Layer, image: int, channel: int) -> tuple[int, int]:
        """Locate an image's channel, as `Problem.as_planes` numbers them.

        Return its offset in the source, or -1 if it is all zeros, and how many channels from there
        on are evenly spaced.
        """
        z, (n, plane) = layer.z, divmod(image, layer.z.out)
        group, k = divmod(channel, layer.group_in)
        tap, c = divmod(k, z.channels)
        at = bordered(plane * z.stride - z.before + tap * z.dilation, z.size, layer.border)
        count = z.channels - c if z.taps > 1 else layer.channels_in - channel
        c, pixel, stride = (
            group * z.channels + c,
            at * layer.height * layer.width,
            layer.src_pixel_stride,
        )
        if channels_last:
            return -1 if at < 0 else (n * z.src_plane + pixel) * stride + c, count
        return -1 if at < 0 else (n * stride + c) * z.src_plane + pixel, count

    return find_plane
