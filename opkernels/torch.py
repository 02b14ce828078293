"""Run a PyTorch model's convolutions on these kernels, in training too. This module needs PyTorch.

>>> import torch
>>> model = convert(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()))
>>> model(torch.ones(1, 3, 8, 8)).sum().backward()
>>> model[0].weight.grad.shape
torch.Size([8, 3, 3, 3])
"""

from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from opkernels._core.entries import warn_caller
from opkernels.functional import _torch_convolve

__all__ = ["convert"]

_Module = TypeVar("_Module", bound=nn.Module)


def _run(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, **more: Any) -> Tensor:
    settings = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    settings |= {"groups": layer.groups, "padding_mode": layer.padding_mode, **more}
    return _torch_convolve.convolve(
        x, weight, bias, len(layer.kernel_size), settings, None, None, True
    )


class _Converted:
    def _get_name(self) -> str:
        return f"opkernels.{type(self).__name__}"


class _Convolution(_Converted):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _run(self, input, weight, bias)


class _Transpose(_Converted):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        sizes = self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation
        extra = self._output_padding(input, output_size, *sizes)
        return _run(self, input, self.weight, self.bias, output_padding=extra)


# A pickled model refers to these classes by name.
class Conv1d(_Convolution, nn.Conv1d): ...


class Conv2d(_Convolution, nn.Conv2d): ...


class Conv3d(_Convolution, nn.Conv3d): ...


class ConvTranspose1d(_Transpose, nn.ConvTranspose1d): ...


class ConvTranspose2d(_Transpose, nn.ConvTranspose2d): ...


class ConvTranspose3d(_Transpose, nn.ConvTranspose3d): ...


_OURS = {
    kind.__bases__[1]: kind for base in (_Convolution, _Transpose) for kind in base.__subclasses__()
}


def convert(module: _Module) -> _Module:
    """Make the module's convolution layers run on opkernels, in place, and return the module.

    Each layer stays the same object, with its parameters, hooks and `state_dict`. A subclass of a
    layer may compute in a way of its own, so it is left as it is, with a warning.

    >>> type(convert(nn.Conv1d(2, 2, 3)))
    <class 'opkernels.torch.Conv1d'>
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {module!r:.60}")
    left = set()
    for layer in module.modules():
        kind, is_parametrized = type(layer), parametrize.is_parametrized(layer)
        if ours := _OURS.get(parametrize.type_before_parametrizations(layer)):
            # PyTorch keeps a parametrization's properties in a class of the layer's own.
            layer.__class__ = (
                type(kind.__name__, (ours,), dict(vars(kind))) if is_parametrized else ours
            )
        elif isinstance(layer, tuple(_OURS)) and not isinstance(layer, _Converted):
            left.add(kind.__name__)
    if left:
        names = ", ".join(sorted(left))
        warn_caller(f"these subclasses of layers stay on PyTorch's convolution: {names}")
    return module
