// This kernel packs weights that are already on the device into a convolution kernel's layout.
//
// Tiling: a thread writes one element of `dst`.
//
// Contract: `table` has an entry for each element of `dst`, as opkernels/functional/_resident.py
// describes. The kernel reads only the elements that the table names, and writes all of `dst`. Each
// of the FORMS rounds as the host's packing does.
#include "common/elements.cuh"

#from opkernels.functional._resident import FORMS

#from opkernels.functional._resident import Arguments

// Rounds to TF32, or truncates where rounding would overflow.
inline float to_tf32(float value) {
  const unsigned bits = __float_as_uint(value) + (fabsf(value) < 3.4e38f ? 0x1000 : 0);
  return __uint_as_float(value != value ? 0x7FC00000 : bits & 0xFFFFE000);
}

extern "C" __global__ void pack_weights(const __grid_constant__ Arguments args) {
  const Index at = global_index();
  wait_for_previous_kernel();
  if (at >= args.size) return;
  const int entry = args.table[at], form = entry & 3;
  const float value = entry < 0 ? 0.0f : float(args.src[entry >> 2]), high = to_tf32(value);
  const float low = is_finite(high) ? to_tf32(value - high) : 0.0f;
  args.dst[at] = Dst(form == COPIED ? value : form == ROUNDED ? float(ELEMENT(value)) : form == HIGH ? high : low);
}
