// This header has the number formats of the tensor cores, one of which the host defines as FORMAT.
// Each is multiplied a slice at a time. A slice is the K extent of one MMA instruction: 32 bytes.
#from opkernels._kernels.conv.cuda.formats import FORMATS, SLICE

// Tensor cores truncate float32 to TF32, so adding half a TF32 ulp first makes them round. Values
// that would round to Inf are left alone. Adding zero canonicalises a NaN, so that it is still NaN
// once truncated.
inline unsigned rounded_for_tf32(unsigned bits) {
  const float value = __uint_as_float(bits);
  return fabsf(value) < 3.4e38f ? bits + 0x1000 : __float_as_uint(value + 0.0f);
}

// Tf32Parts is a thread's share of the inputs for 16 pixels by one slice, split into high and low
// parts for 3xTF32. The low part of Inf would be NaN, and so might the product of Inf with a
// weight's low part. So `low` and `finite_high` are zero for an infinite input.
struct Tf32Parts {
  unsigned high[4], finite_high[4], low[4];
  Tf32Parts() = default;
  explicit Tf32Parts(const unsigned (&bits)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = __uint_as_float(bits[i]);
      const float finite = fabsf(value) > 3.40282347e38f ? 0.0f : value;
      high[i] = bits[i] & 0xFFFFE000, finite_high[i] = __float_as_uint(finite) & 0xFFFFE000;
      low[i] = __float_as_uint(finite - __uint_as_float(finite_high[i]));
    }
  }
};
