"""`audit`: finding the kernels of a profile that run slower than they should."""
