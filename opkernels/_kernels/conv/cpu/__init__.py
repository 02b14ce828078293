"""This package holds what the CPU's convolution algorithms share.

Each algorithm accumulates in float32, or in int32 for uint8, in a small workspace. Two routines
deal with the dtype and the layout of the caller's arrays: `stage` on the way in, and `write` on the
way out. They are compiled separately and called by address, so that an algorithm need not be
compiled again for each dtype and layout.

The CPU's kernels use these terms:

- A task is one thread's unit of work, and computes one block of the result.
- A patch is the zero-padded copy of a block's input, with its halo. To stage is to make that copy.
- A panel is the output channels of one register tile, and their packed weights.
- A slab is the input channels that are staged together.
- A step is one iteration of the micro-kernel along the reduction dimension (K, or `depth`).
- A chunk is a run of steps that is accumulated in registers. Between chunks, the partial sums wait
  in the workspace, in the accumulator buffer (`acc_buf`).
- Planar data is stored channel by channel, as in NCHW. A pitch is a stride in memory.
- On the matrix unit, a tile is one of its registers, and a piece is one of the bfloat16 values that
  a wider float is split into.
- A square is the 8×8 elements that are transposed together in registers.
"""
