// This header finds what lies outside an array, as `bordered` in opkernels/_core/geometry.py does.
#from opkernels._core.geometry import BORDERS

// Returns the index that a position on an endless axis reads, or -1 for a zero.
inline int bordered(int at, int size, int border) {
  if ((unsigned)at < (unsigned)size) return at;
  if (border == ZEROS) return -1;
  if (border == REPLICATE || size == 1) return at < 0 ? 0 : size - 1;
  const unsigned period = border == CIRCULAR ? size : 2u * size - 2 * (border == REFLECT);
  const unsigned phase = at < 0 ? period - 1 - ~at % period : at % period;
  return phase < size ? phase : period - phase - (border == SYMMETRIC);
}
