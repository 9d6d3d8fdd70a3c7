"""What compiled code is written with: Numba's cache, raw memory and LLVM vectors."""
