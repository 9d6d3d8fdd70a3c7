"""The public face of PpMatmul: checked arguments in, the tiling and its kernel key out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from opperf_ml.core.dtypes import SPELLINGS
from opperf_ml.core.fields import Choice, Flag, Size
from opperf_ml.tiling.ppmatmul import PpProblem, pp_loops

_MM_TYPES = ("default", "dequant", "accum_atomic", "with_bias", "ein_sum")
_QUANT_MODES = ("per_channel_symm", "per_channel_asymm", "per_token_symm")
_FORMATS = ("nd", "nz")  # The key holds a format as its place here.
# The reference has no code for int8, and leaves those fields at fp16's.
_TYPE_CODES = {"fp16": 1, "bf16": 2, "int8": 1}
_TYPE_BITS = 3
# The reference works out the swizzle in single precision, which is exact only up to here.
_LONGEST_SIDE = 15_999_999


@dataclass(frozen=True)
class PpTiling:
    """How PpMatmul cuts up a product. The names are the kernel's own.

    Attributes:
        m0: The rows of one output tile.
        n0: Its columns.
        k0: The depth of one step of the K loop. It is often more than k.
        m_loop: The tiles along m.
        n_loop: The tiles along n.
        k_loop: The steps of the K loop.
        core_loop: The tiles of the whole batch, modulo 2^32.
        block_dim: The cores that are started.
        swizzle_direction: 0 if the cores sweep bands of tile rows along n, and 1 if they sweep
            bands of tile columns along m.
        swizzle_count: The width of such a band, in tiles.
        tiling_key: The bits that select the kernel's variant. Where they hold the dtypes, int8 has
            the code of fp16, so the key alone does not identify a kernel.
    """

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


class _KeyField(NamedTuple):
    value: int
    bits: int = 1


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
    """Tile `batch` products C[m, n] = A[m, k] x B[k, n], exactly as sgl-kernel-npu's PpMatmul does.

    This is not the tiler of CANN's MatMulV2 or MatMulV3. The default chip is the Ascend 910B2.

    Args:
        m: The rows of A and of C, below 16,000,000.
        k: The columns of A and the rows of B, below 2^31.
        n: The columns of B and of C, below 16,000,000.
        core_num: The chip's cube cores.
        l2_bytes: The size of its L2 cache.
        l0c_bytes: The size of one core's accumulator, L0C.
        batch: How many such products one call computes.
        dtype: The type of A and B: "bf16", "fp16" or "int8".
        out_dtype: The type of C: "bf16" or "fp16". It changes only the key.
        trans_a: 1 if A is stored as [k, m].
        trans_b: 1 if B is stored as [n, k], as a linear layer's weight is.
        bias: 1 if a bias is added. It changes only the key; tiles make room for a bias under
            `mm_type="with_bias"`.
        mm_type: "default", "dequant", "accum_atomic", "with_bias" or "ein_sum".
        quant_mode: "per_channel_symm", "per_channel_asymm" or "per_token_symm". It changes only
            the key.
        format_a: The layout of A: "ND" for row-major, or "NZ" for the cube's blocks. It changes
            only the key.
        format_b: The same for B.
        format_c: The same for C.
        group: A label, which is ignored. It lets a row of test vectors be passed whole.

    Returns:
        The tile's size, the loop counts, the order of the tiles and the kernel's key.

    Raises:
        ShapeError: An argument is out of range, or is none of its options.

    Example:
        >>> from opperf_ml.tiling import pp_matmul
        >>> tiling = pp_matmul(m=4096, k=4096, n=4096, dtype="fp16")
        >>> tiling.m0, tiling.n0, tiling.k0
        (128, 256, 256)
        >>> tiling.core_loop, tiling.block_dim
        (512, 24)
    """
    dtype = _option("dtype", dtype, tuple(_TYPE_CODES))
    out_dtype = _option("out_dtype", out_dtype, ("fp16", "bf16"))
    mm_type = _option("mm_type", mm_type, _MM_TYPES)
    quant_mode = _option("quant_mode", quant_mode, _QUANT_MODES)
    formats = (
        _option("format_a", format_a, _FORMATS),
        _option("format_b", format_b, _FORMATS),
        _option("format_c", format_c, _FORMATS),
    )
    bias = Flag("bias").encode(bias)
    problem = PpProblem(
        batch=Size("batch", most=2**32 - 1).encode(batch),
        m=Size("m", most=_LONGEST_SIDE).encode(m),
        k=Size("k", most=2**31 - 1).encode(k),
        n=Size("n", most=_LONGEST_SIDE).encode(n),
        int8=dtype == "int8",
        trans_a=Flag("trans_a").canonical(trans_a),
        trans_b=Flag("trans_b").canonical(trans_b),
        with_bias=mm_type == "with_bias",
        cores=Size("core_num", most=4096).encode(core_num),
        l2_bytes=Size("l2_bytes", most=2**40).encode(l2_bytes),
        l0c_bytes=Size("l0c_bytes", least=1024, most=2**30).encode(l0c_bytes),
    )
    loops = pp_loops(problem)
    special_int8 = problem.int8 and (out_dtype == "bf16" or quant_mode == "per_token_symm")
    if mm_type != "default" or special_int8:
        key = _wide_key(
            problem, loops["swizzle_direction"], (dtype, dtype, out_dtype), formats, bias
        )
    else:
        key = _narrow_key(problem, loops["swizzle_direction"], bias)
    return PpTiling(**loops, tiling_key=key)


def _option(name: str, value: str, options: tuple[str, ...]) -> str:
    return Choice(name, options=options, spellings=SPELLINGS).canonical(value)


def _narrow_key(problem: PpProblem, direction: int, bias: int) -> int:
    split_k = 0  # The reference never sets it.
    flags = (direction, problem.trans_a, problem.trans_b, problem.int8, bias, split_k)
    return _packed(map(_KeyField, flags))


def _wide_key(
    problem: PpProblem, direction: int, dtypes: Iterable[str], formats: Iterable[str], bias: int
) -> int:
    """`dtypes` and `formats` are those of A, B and C."""
    fields = [_KeyField(flag) for flag in (direction, problem.trans_a, problem.trans_b)]
    fields += [_KeyField(_TYPE_CODES[dtype], _TYPE_BITS) for dtype in dtypes]
    fields += [_KeyField(_FORMATS.index(layout)) for layout in formats]
    fields.append(_KeyField(bias))
    return _packed(fields)


def _packed(fields: Iterable[_KeyField]) -> int:
    """Join the fields into one integer, with the first in its highest bits."""
    key = 0
    for value, bits in fields:
        key = key << bits | value
    return key
