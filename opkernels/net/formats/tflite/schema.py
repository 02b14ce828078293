"""This module has the parts of TFLite's schema that the reader needs, and decodes a file by them.

An option that TensorFlow also has bears TensorFlow's name, so that one rule serves both.
"""

import struct

from opkernels._core.errors import ModelError
from opkernels.net.formats import files
from opkernels.net.formats.tflite.tables import Decoder, Fields, named
from opkernels.net.limits import check_layer_count

VERSION = 3
_DTYPES = (
    "float32|float16|int32|uint8|int64|string|bool|int16|complex64|int8|float64|complex128|uint64"
    "|resource|variant|uint32|uint16|int4|bfloat16|int2|uint4|float8_e4m3fn|float8_e5m2"
)
_MODEL = "0.version:uint32 1.codes:Code[] 2.subgraphs:Subgraph[] 4.buffers:Buffer[]"
_TABLES = {
    "Code": "0.short:int8 1.custom:string 3.long:int32",
    "Subgraph": "0.tensors:Tensor[] 1.inputs:int32[] 2.outputs:int32[] 3.operators:Operator[]",
    "Buffer": "0.data:uint8[] 1.offset:uint64 2.size:uint64",
    "Tensor": (
        f"0.shape:int32[] 1.dtype:{_DTYPES} 2.buffer:uint32 3.name:string 4.quantisation:Scales"
        " 5.is_variable:bool 6.sparsity:any 7.signature:int32[] 10.external:uint32"
    ),
    "Scales": "2.scale:float32[] 3.zero_point:int64[] 4.scheme:uint8 6.axis:int32",
    "Operator": (
        "0.code:uint32 1.inputs:int32[] 2.outputs:int32[] 3.options_type:uint8 4.options:any"
        " 5.custom_options:uint8[]"
    ),
}
_FUSED = "activation:NONE|RELU|RELU_N1_TO_1|RELU6|TANH|SIGN_BIT"
_WINDOW = "0.padding:SAME|VALID 1.stride_w:int32 2.stride_h:int32"
_POOL = 5, f"{_WINDOW} 3.width:int32 4.height:int32 5.{_FUSED}"
REDUCTIONS = {
    "MEAN": "Mean", "SUM": "Sum", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min", "REDUCE_PROD": "Prod",
}  # fmt: skip
# Each operator's options have a code in the schema's union of them, and these fields.
_OPTIONS = {
    "CONV_2D": (1, f"{_WINDOW} 3.{_FUSED} 4.dilation_w:int32=1 5.dilation_h:int32=1"),
    "DEPTHWISE_CONV_2D": (2, f"{_WINDOW} 4.{_FUSED} 5.dilation_w:int32=1 6.dilation_h:int32=1"),
    "TRANSPOSE_CONV": (49, f"{_WINDOW} 3.{_FUSED}"),
    "FULLY_CONNECTED": (8, f"0.{_FUSED} 1.is_shuffled:bool 2.keep_dims:bool 5.scheme:any"),
    "BATCH_MATMUL": (101, "0.transpose_a:bool 1.transpose_b:bool"),
    "AVERAGE_POOL_2D": _POOL,
    "MAX_POOL_2D": _POOL,
    "L2_POOL_2D": _POOL,
    "RESIZE_BILINEAR": (15, "2.align_corners:bool 3.half_pixel_centers:bool"),
    "RESIZE_NEAREST_NEIGHBOR": (74, "0.align_corners:bool 1.half_pixel_centers:bool"),
    "LOCAL_RESPONSE_NORMALIZATION": (
        13, "0.depth_radius:int32 1.bias:float32 2.alpha:float32 3.beta:float32",
    ),
    "L2_NORMALIZATION": (12, f"0.{_FUSED}"),
    "ADD": (11, f"0.{_FUSED}"),
    "SUB": (28, f"0.{_FUSED}"),
    "MUL": (21, f"0.{_FUSED}"),
    "DIV": (29, f"0.{_FUSED}"),
    "SOFTMAX": (9, "0.beta:float32"),
    "LEAKY_RELU": (75, "0.alpha:float32"),
    "GELU": (116, "0.approximate:bool"),
    **dict.fromkeys(REDUCTIONS, (27, "0.keep_dims:bool")),
    "CONCATENATION": (10, f"0.axis:int32 1.{_FUSED}"),
    "RESHAPE": (17, "0.new_shape:int32[]"),
    "SQUEEZE": (30, "0.squeeze_dims:int32[]"),
    "SPACE_TO_DEPTH": (19, "0.block_size:int32"),
    "DEPTH_TO_SPACE": (94, "0.block_size:int32"),
    "GATHER": (23, "0.axis:int32 1.batch_dims:int32"),
    "SPLIT": (35, "0.num_split:int32"),
    "PACK": (59, "1.axis:int32"),
    "UNPACK": (64, "0.num:int32 1.axis:int32"),
    "MIRROR_PAD": (77, "0.mode:REFLECT|SYMMETRIC"),
    "STRIDED_SLICE": (
        32,
        "0.begin_mask:int32 1.end_mask:int32 2.ellipsis_mask:int32 3.new_axis_mask:int32"
        " 4.shrink_axis_mask:int32 5.offset:bool",
    ),
}  # fmt: skip
# These are all the builtin operators in the order of their codes, so that a refusal can name any.
_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM
    CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
    SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
    CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE
    SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK
    REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR
    LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS
    WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG
    REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY
    STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL
    STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
    STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
    STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE
    STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE
    DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT
    STABLEHLO_CBRT STABLEHLO_CASE
""".split()  # noqa: SIM905


def decoded(content: bytes, path: files.Source) -> tuple[Fields, list[Fields]]:
    """Return the main subgraph and the buffers. Each operator has its `op` and its `options`."""
    if content[4:8] != b"TFL3":
        raise files.format_error(path, files.Format.TFLITE)
    decoder = Decoder(content, _TABLES)
    try:
        model = decoder.root(_MODEL)
        if model["version"] != VERSION:
            raise ModelError(f"its schema has version {model['version']}, not {VERSION}")
        if not model["subgraphs"]:
            raise ModelError("it has no subgraph")
        main = model["subgraphs"][0]
        check_layer_count(len(main["operators"]))
        for operator in main["operators"]:
            operator["op"] = _op(item(model["codes"], operator["code"], "operator code"))
            operator["options"] = _options(decoder, operator)
    except ModelError:
        raise
    except (struct.error, ValueError, TypeError) as error:  # An offset leads out of the file.
        raise files.format_error(path, files.Format.TFLITE) from error
    return main, model["buffers"]


def item(items: list[Fields], index: int, what: str) -> Fields:
    if not 0 <= index < len(items):
        raise ModelError(f"it refers to {what} {index}, and has only {len(items)}")
    return items[index]


def _op(code: Fields) -> str:
    """Name an operator. Old files have only the short code, which stops at 127."""
    name = named(_OPERATORS, max(code["short"], code["long"]))
    return f"custom operator {code['custom']:.200}" if name == "CUSTOM" else name


def _options(decoder: Decoder, operator: Fields) -> Fields:
    if operator["op"] not in _OPTIONS:
        return {"custom_options": operator["custom_options"]}
    code, line = _OPTIONS[operator["op"]]
    if operator["options_type"] not in (0, code):
        raise ModelError(f"one of its {operator['op']} layers has another operator's options")
    return decoder.table(operator["options"] if operator["options_type"] else None, line)
