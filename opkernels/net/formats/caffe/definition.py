"""Parse a prototxt, with the field names and defaults of Caffe and of its common forks."""

import collections
import re
from typing import Any

from google.protobuf import text_format

from opkernels._core.errors import ModelError
from opkernels.net.formats import files, schema
from opkernels.net.limits import MAX_NESTING, check_limit

MAX_BYTES = 1 << 24
# These are the layer types of the old syntax, `layers`. In upper case they are its enum's values,
# and without the underscores they are the modern type names.
OLD_TYPES = """None Accuracy BNLL Concat Convolution Data Dropout Euclidean_Loss Flatten HDF5_Data
    HDF5_Output Im2col Image_Data Infogain_Loss Inner_Product LRN Multinomial_Logistic_Loss Pooling
    ReLU Sigmoid Softmax Softmax_Loss Split TanH Window_Data Eltwise Power
    Sigmoid_Cross_Entropy_Loss Hinge_Loss Memory_Data ArgMax Threshold Dummy_Data Slice MVN AbsVal
    Silence Contrastive_Loss Exp Deconvolution Crop""".split()  # noqa: SIM905

_ENGINE = " engine:DEFAULT|CAFFE|CUDNN"
_SIDES = (
    " kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32 pad_h:uint32 pad_w:uint32"
)
_WEIGHTED = (
    " num_output:uint32 bias_term:bool=true axis:int32=1 weight_filler:Filler bias_filler:Filler"
)
_BROADCAST = "axis:int32=1 num_axes:int32=1 filler:Filler"
_AFFINE = " scale:float=1 shift:float"
# These are the fields of each NAME_param message. A field that is not listed might change the
# result, so it is recorded as the layer's `fault`, which is raised if the layer is translated.
_SETTINGS = {
    "batch_norm": "use_global_stats:bool=true moving_average_fraction:float eps:float=1e-5"
    " scale_bias:bool scale_filler:Filler bias_filler:Filler" + _ENGINE,
    "bias": _BROADCAST,
    "bn": "bn_mode:LEARN|INFERENCE scale_filler:Filler shift_filler:Filler",
    "clip": "min:float max:float",
    "concat": "axis:int32=1 concat_dim:uint32",
    "convolution": "kernel_size:uint32[] stride:uint32[] pad:uint32[] dilation:uint32[]"
    " group:uint32=1 force_nd_im2col:bool" + _SIDES + _WEIGHTED + _ENGINE,
    "crop": "axis:int32=2 offset:uint32[]",
    "dropout": "dropout_ratio:float=0.5 scale_train:bool=true sample_weights_test:bool",
    "eltwise": "operation:PROD|SUM|MAX=SUM coeff:float[] stable_prod_grad:bool",
    "elu": "alpha:float=1",
    "exp": "base:float=-1" + _AFFINE,
    "flatten": "axis:int32=1 end_axis:int32=-1",
    "inner_product": "transpose:bool" + _WEIGHTED,
    "input": "shape:Shape[]",
    "interp": "height:int32 width:int32 zoom_factor:int32=1 shrink_factor:int32=1"
    " pad_beg:int32 pad_end:int32",
    "log": "base:float=-1" + _AFFINE,
    "lrn": "local_size:uint32=5 alpha:float=1 beta:float=0.75 k:float=1"
    " norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL" + _ENGINE,
    "memory_data": "batch_size:uint32 channels:uint32 height:uint32 width:uint32",
    "mvn": "normalize_variance:bool=true across_channels:bool eps:float=1e-9",
    "norm": "across_spatial:bool=true channel_shared:bool=true eps:float=1e-10 scale_filler:Filler",
    "permute": "order:uint32[]",
    "pooling": "pool:MAX|AVE|STOCHASTIC kernel_size:uint32[] stride:uint32[] pad:uint32[]"
    " global_pooling:bool ceil_mode:bool=true round_mode:CEIL|FLOOR" + _SIDES + _ENGINE,
    "power": "power:float=1" + _AFFINE,
    "prelu": "channel_shared:bool filler:Filler",
    "python": "module:string layer:string param_str:string share_in_parallel:bool",
    "reduction": "operation:SUM|ASUM|SUMSQ|MEAN axis:int32 coeff:float=1",
    "relu": "negative_slope:float" + _ENGINE,
    "reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "scale": _BROADCAST + " bias_term:bool bias_filler:Filler",
    "shuffle_channel": "group:uint32=1",
    "slice": "axis:int32=1 slice_dim:uint32 slice_point:uint32[]",
    "softmax": "axis:int32=1" + _ENGINE,
    "swish": "beta:float=1",
    "tile": "axis:int32=1 tiles:int32",
    "upsample": "scale:float=2 scale_h:uint32 scale_w:uint32 pad_out_h:bool pad_out_w:bool"
    " upsample_h:uint32 upsample_w:uint32",
}
_LAYER = " fault:string name:string bottom:string[] top:string[] include:Rule[] exclude:Rule[]"
_LAYER += " transform_param:Transform " + " ".join(f"{n}_param:{n}_param" for n in _SETTINGS)
_Net = schema.messages(
    Net="name:string input:string[] input_shape:Shape[] input_dim:int64[] state:State"
    " layer:Layer[] layers:OldLayer[]",
    Layer="type:string" + _LAYER,
    OldLayer="type:" + "|".join(OLD_TYPES).upper() + _LAYER,
    Shape="dim:int64[]",
    State="level:int32 stage:string[]",
    Rule="phase:TRAIN|TEST=TEST min_level:int32=-2147483648 max_level:int32=2147483647"
    " stage:string[] not_stage:string[]",
    Filler="type:string=constant value:float",
    Transform="crop_size:uint32 force_gray:bool",
    **{f"{name}_param": fields for name, fields in _SETTINGS.items()},
)
_SKIPPED = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?""")
_OUTLINE = re.compile(r"\b(\w++)\s*+(?::\s*+([{<])?|([{<]))|([{<])|[}>]")


def parsed(path: files.Source) -> Any:
    raw = files.content(path, MAX_BYTES)
    wide = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = raw.decode("utf-16" if wide else "utf-8-sig", "replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise files.format_error(path, files.Format.PROTOTXT, "it is not text")
    faults = _faults(text)
    try:
        net = text_format.Merge(text, _Net(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise files.format_error(path, files.Format.PROTOTXT, f"{error!s:.300}") from error
    if not (net.layer or net.layers):
        raise files.format_error(path, files.Format.PROTOTXT, "it has no layers")
    for (form, place), fault in faults.items():
        getattr(net, form)[place].fault = fault
    return net


def _faults(text: str) -> dict[tuple[str, int], str]:
    """Find the mistakes that protobuf's parser misses when it may skip unknown fields.

    Raise ModelError for deep nesting or an unclosed brace. Return each layer's first unknown
    setting, keyed by its syntax ("layer" or "layers") and its index.
    """
    bare, within, faults = _SKIPPED.sub("", text), [""], dict[tuple[str, int], str]()
    opened = collections.Counter[str]()
    for found in _OUTLINE.finditer(bare):
        field, message = found[1], _Net.DESCRIPTOR.file.message_types_by_name.get(within[-1])
        unknown = field and len(within) == 3 and message and field not in message.fields_by_name
        if unknown and within[1] in ("layer", "layers"):
            fault = f"{within[-1]} has the unknown setting {field}"
            faults.setdefault((within[1], opened[within[1]] - 1), fault)
        if found[2] or found[3] or found[4]:
            opened[field] += len(within) == 1
            within.append(field)
            check_limit("its nesting reaches a depth of", len(within) - 1, MAX_NESTING)
        elif not field and len(within) > 1:
            within.pop()
    if len(within) > 1:
        raise ModelError(f"it is cut short, or lacks a closing brace: {within[-1]} does not end")
    return faults
