"""What the CPU's convolution algorithms share.

Each algorithm sums in float32, or in int32 for bytes, in a small workspace. The dtype and the
layout of the caller's arrays are left to `stage` on the way in, and `write` on the way out.
They are compiled on their own and called by address, so the builds add up and do not multiply.
"""
