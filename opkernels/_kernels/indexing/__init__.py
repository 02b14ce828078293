"""These kernel families find and follow indices. Their operators serve networks and `nms`.

Each module is one family, with its Param, its problem, its reference and its launchers.

    top_k     sorts lines, or finds their best elements, and returns indices
    gather    reads through indices, or only works out the rows that they point to
    scatter   applies updates to rows, in an order that `top_k` has fixed
    compact   lists the elements that are not zero, and counts them
    nms       suppresses overlapping boxes, in an order that `top_k` has fixed
    sample    interpolates feature maps at given coordinates
"""
