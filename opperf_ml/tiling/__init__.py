"""How kernels divide their work. `pp_matmul` is public; the other tilers feed the features."""

from opperf_ml.tiling.ppmatmul_call import PpTiling, pp_matmul

__all__ = ["PpTiling", "pp_matmul"]
