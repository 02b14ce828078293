"""A prescale is a factor, a power of two, that keeps a sum of squares within float32's range.

If the root of such a sum is not between SMALLEST and LARGEST, squares may have vanished or
overflowed. A kernel then sums them again, with the values multiplied or divided by PRESCALE.
"""

SMALLEST, LARGEST, PRESCALE = 2.0**-50, 2.0**63, 2.0**90
