// This kernel runs a dense filter, or a pass along y and then one along x, from local memory.
//
// Tiling: a work-group converts the inputs of `rows` by `columns` outputs of one plane, with their
// border. Channels stay interleaved, and rows lie end to end, so a term is one offset for every
// output. A work-item sums HELD outputs at a time. Those that fall between the rows are dropped.
//
// Contract: the host defines NUMBERS, the size of local memory, and APART, the distance between a
// work-item's outputs. Local memory holds the inputs, and from `line_start` on the first pass's
// result, each followed by HELD times APART outputs to spare.
#include "filter/filter.clh"

#from opkernels._kernels.filter.gpu.structs import CHUNK, HELD, Tiles as Arguments

INLINE void add_up(Real totals[HELD], local const Real* first, constant Pass* pass,
                   global const int* offsets, global const Real* weights) {
  EACH(i, HELD) totals[i] = 0;
  for (int t = pass->first; t < pass->end;) {
    Real sums[HELD] = {0};
    for (const int end = DOUBLES ? pass->end : min(t + CHUNK, pass->end); t < end; ++t) {
      local const Real *line = first + offsets[2 * t], *mirror = first + offsets[2 * t + STRICT];
      EACH(i, HELD)
        sums[i] = with_term(sums[i], line[APART * i], mirror[APART * i], weights[2 * t + 1], weights[2 * t]);
    }
    EACH(i, HELD) totals[i] += sums[i];
  }
}

kernel void filter_tiles(ARRAYS, global const int* offsets, global const Real* weights, constant Arguments* args) {
  local Real numbers[NUMBERS];
  constant Arrays* a = &args->arrays;
  long outer = get_group_id(0);
  const int left = unravel(&outer, args->across) * args->columns, top = unravel(&outer, args->down) * args->rows,
            plane = unravel(&outer, a->z.out);
  const int inner = a->inner, pitch = args->pitch, x0 = left - a->x.before, height = args->rows + a->y.taps - 1;
  const int item = get_local_id(0), items = get_local_size(0), lane = item % APART, teams = items / APART;
  // These elements of a row lie inside the source.
  const int begin = clamp(-x0, 0, pitch / inner) * inner, end = clamp(a->x.size - x0, 0, pitch / inner) * inner;

  // A team of APART work-items takes a row, or all the teams share each row if there are few.
  const bool shares = a->z.taps * height < teams;
  for (int line = shares ? 0 : item / APART; line < a->z.taps * height; line += shares ? 1 : teams) {
    const long row = find_row(a, outer, plane - a->z.before + line / height, top - a->y.before + line % height);
    const int start = shares ? item : lane, step = shares ? items : APART, inside = row < 0 ? 0 : max(end - begin, 0);
    global const Src* first = src + src_at + row + (long)x0 * inner;
    local Real* own = numbers + line * pitch;
    for (int i = begin + start; i < begin + inside; i += step) own[i] = FROM_SRC(first[i]) * NUMBER(a->headroom);
    for (int j = start; j < pitch - inside; j += step) {
      const int i = j < begin ? j : j + inside;
      own[i] = input(a, src + src_at, row, x0 + i / inner, i % inner);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  Real totals[HELD];
  const int count = min(args->rows, a->y.out - top) * pitch, own = item / APART * APART * HELD + lane;
  for (int first = own; args->line_start && first < count; first += items * HELD) {
    add_up(totals, numbers + first, &args->down_pass, offsets, weights);
    EACH(i, HELD) {
      Real total = divided(totals[i], args->down_pass.divisor);
      if (ROUNDS_BETWEEN) total = FROM_DST(rounded(a, total));
      if (args->refills) {
        const int x = (first + APART * i) % pitch;
        if (x < begin || x >= end) total = NUMBER(a->fill) * NUMBER(a->headroom);
      }
      numbers[args->line_start + first + APART * i] = total;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  dst += dst_at + find_result(a, outer, plane, top) + (long)left * inner;
  const int length = min(args->columns, a->x.out - left) * inner;
  const float per_pitch = 1.0f / pitch;
  for (int first = own; first < count; first += items * HELD) {
    add_up(totals, numbers + args->line_start + first, &args->last_pass, offsets, weights);
    EACH(i, HELD) {
      const int at = first + APART * i, y = (at + 0.5f) * per_pitch, x = at - y * pitch;
      if (at < count && x < length) dst[y * (a->x.out * a->inner) + x] = finished(a, totals[i], args->last_pass.divisor);
    }
  }
}
