// This kernel folds the border of a padded gradient back into the array.
//
// Tiling: a thread sums the padded places of one element, in order.
//
// Contract: the arrays are (outer, z, y, x, inner). The kernel writes all of `dst`.
#include "common/elements.cuh"

#from opkernels.conv_transpose.fold import Arguments

extern "C" __global__ void fold(const __grid_constant__ Arguments args) {
  const Index item = global_index(), *table = args.table;
  Index outer = item;
  const Index channel = unravel(outer, args.inner), *x = table + args.x.first + unravel(outer, args.x.size);
  const Index *y = table + args.y.first + unravel(outer, args.y.size), *z = table + args.z.first + unravel(outer, args.z.size);
  wait_for_previous_kernel();
  if (item >= args.items) return;

  Real total = 0;
  for (Index i = z[0]; i < z[1]; ++i)
    for (Index j = y[0]; j < y[1]; ++j)
      for (Index k = x[0]; k < x[1]; ++k) {
        const Index row = (outer * args.z.padded + table[i]) * args.y.padded + table[j];
        total += converted<Real>(args.src[(row * args.x.padded + table[k]) * args.inner + channel]);
      }
  args.dst[item] = converted<ELEMENT>(total);
}
