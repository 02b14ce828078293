// This header finds a thread's run of a strided copy. The including file declares Runs.

// Sets each view's offset, in elements. Returns how many columns lie from there to the end of the
// row, or 0 if the thread has no run.
template <int N>
inline Index locate_run(const Runs& runs, Index (&at)[N]) {
  Index rest = global_index(), count = runs.columns;
  const bool in_range = rest < runs.items;
  EACH(v, N) at[v] = runs.starts[v];
  for (int a = 0; a < runs.axes; ++a) {
    const Axis& axis = runs.axis[a];
    const Index index = a + 1 < runs.axes ? unravel(rest, axis.size) : rest;
    count -= index * axis.column;
    EACH(v, N) at[v] += index * axis.steps[v];
  }
  return in_range ? count : 0;
}
