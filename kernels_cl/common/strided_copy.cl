// This kernel copies between two strided views of the same shape. Each work-item copies one word.
// The host defines the type WORD and the rank AXES. Strides are in words, and may be negative.

typedef long Index;
#from opkernels._backends.opencl.arguments import CopyAxis
typedef struct { CopyAxis axes[AXES]; } Layout;

kernel void strided_copy(global WORD* dst, long dst_at, global const WORD* src, long src_at,
                         long words, Layout layout) {
  long rest = get_global_id(0);
  if (rest >= words) return;
  for (int i = AXES - 1; i >= 0; --i) {
    const long index = rest % layout.axes[i].size;
    rest /= layout.axes[i].size;
    src_at += index * layout.axes[i].src_stride;
    dst_at += index * layout.axes[i].dst_stride;
  }
  dst[dst_at] = src[src_at];
}
