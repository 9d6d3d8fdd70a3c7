"""CANN's kernels, as profiles name them, to the shapes of our ops."""
