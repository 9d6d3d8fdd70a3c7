"""The public face of PpMatmul: checked arguments in, the tiling and its kernel key out."""

from dataclasses import dataclass

from opperf_ml.core.dtypes import SPELLINGS
from opperf_ml.core.fields import Choice, Flag, Size
from opperf_ml.tiling.ppmatmul import PpProblem, pp_loops

_MM_TYPES = ("default", "dequant", "accum_atomic", "with_bias", "ein_sum")
_QUANT_MODES = ("per_channel_symm", "per_channel_asymm", "per_token_symm")
# The reference has no code for int8, and leaves those fields at fp16's.
_TYPE_CODES = {"fp16": 1, "bf16": 2, "int8": 1}


@dataclass(frozen=True)
class PpTiling:
    m0: int
    n0: int
    k0: int
    m_loop: int
    n_loop: int
    k_loop: int
    core_loop: int
    block_dim: int
    swizzle_direction: int
    swizzle_count: int
    tiling_key: int


def pp_matmul(
    *,
    m: int,
    k: int,
    n: int,
    core_num: int = 24,
    l2_bytes: int = 192 * 2**20,
    l0c_bytes: int = 128 * 2**10,
    batch: int = 1,
    dtype: str = "bf16",
    out_dtype: str = "bf16",
    trans_a: int = 0,
    trans_b: int = 1,
    bias: int = 0,
    mm_type: str = "default",
    quant_mode: str = "per_channel_symm",
    format_a: str = "ND",
    format_b: str = "ND",
    format_c: str = "ND",
    group: str = "",
) -> PpTiling:
    """Tile `batch` products [m, k] x [k, n]. The default chip is the 910B2; `group` is a label and is ignored."""
    dtype = _word("dtype", dtype, tuple(_TYPE_CODES))
    out_dtype = _word("out_dtype", out_dtype, ("fp16", "bf16"))
    mm_type = _word("mm_type", mm_type, _MM_TYPES)
    per_token = _word("quant_mode", quant_mode, _QUANT_MODES) == "per_token_symm"
    formats = {"format_a": format_a, "format_b": format_b, "format_c": format_c}
    nz = [(_word(name, value, ("nd", "nz")) == "nz", 1) for name, value in formats.items()]
    has_bias = Flag("bias").encode(bias)
    problem = PpProblem(
        batch=Size("batch", most=2**32 - 1).encode(batch),
        m=Size("m", most=15_999_999).encode(m),
        k=Size("k", most=2**31 - 1).encode(k),
        n=Size("n", most=15_999_999).encode(n),
        int8=dtype == "int8",
        trans_a=bool(Flag("trans_a").encode(trans_a)),
        trans_b=bool(Flag("trans_b").encode(trans_b)),
        with_bias=mm_type == "with_bias",
        cores=Size("core_num", most=4096).encode(core_num),
        l2_bytes=Size("l2_bytes", most=2**40).encode(l2_bytes),
        l0c_bytes=Size("l0c_bytes", least=1024, most=2**30).encode(l0c_bytes),
    )
    loops = pp_loops(problem)
    parts = [
        (loops["swizzle_direction"], 1),
        (problem.trans_a, 1),
        (problem.trans_b, 1),
    ]  # (value, width in bits)
    if mm_type != "default" or (problem.int8 and (out_dtype == "bf16" or per_token)):
        parts += [
            *((_TYPE_CODES[each], 3) for each in (dtype, dtype, out_dtype)),
            *nz,
            (has_bias, 1),
        ]
    else:
        parts += [
            (problem.int8, 1),
            (has_bias, 1),
            (0, 1),
        ]  # The last bit is split-K, which is never set.
    key = 0
    for value, width in parts:
        key = key << width | value
    return PpTiling(**loops, tiling_key=key)


def _word(name: str, value: str, options: tuple[str, ...]) -> str:
    return options[Choice(name, options=options, spellings=SPELLINGS).encode(value)]
