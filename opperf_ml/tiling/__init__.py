"""How kernels divide their work among a chip's cores.

A tile is the block of the output that one core computes at a time, a task is one core's share of
the work on a tile, and a wave is one task on every core. `pp_matmul` is public. The other tilers
feed the work terms and features of the op families.
"""

from opperf_ml.tiling.ppmatmul_call import PpTiling, pp_matmul

__all__ = ["PpTiling", "pp_matmul"]
