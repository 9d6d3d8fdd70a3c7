"""What each name in an explanation means, and which kind of cost each work term is.

A built-in family says what its terms and features mean in the comments beside their fields, and
those are read here. So a new term needs only its comment, and its kind in `_KINDS`.
"""

import inspect
import re
from collections.abc import Iterable
from functools import cache

from opperf_ml.ops import Family
from opperf_ml.ops.defined.family import DefinedFamily

LAUNCH = "launch"
HOST = "host"

_OTHER = "other work"
_MEMORY = "memory traffic"
# What each kind of cost means, and its terms.
_KINDS = {
    "matrix arithmetic": (
        "Work on the matrix units, with the padding of tiles and the idle cores of a last wave.",
        "cube ideal_cube square_waves slots compute ideal_compute padded_compute",
    ),
    "vector arithmetic": ("Work on the vector units.", "vector softmax row paired_rows selection"),
    _MEMORY: (
        "Reading and writing the device's memory.",
        "memory spill strided_spill core_spill core_stream overflow uncached input output"
        " conversion weights weight_stream weight_reload stride_conflict local_rows routed_rows"
        " activation query_output cache_reload scores batch_scores gather state chunk_states",
    ),
    "cache traffic": ("Loading tiles from the L2 cache into the cores.", "l1_load partial_block"),
    "links": (
        "Sending data to other devices, and the latency of each hop.",
        "link network hops link_hops network_hops two_node_hops further_hops short_protocol"
        " bulk_setup bulk_hops unaligned",
    ),
    "fixed costs": (
        "Starting the kernel, its cores, its tasks and each turn of its loops.",
        "launch core_start rows k_loop experts key_steps shared_steps grouped_steps tasks"
        " key_tasks requests cache_rows merge pipeline_fill grouped_fill waves paired_waves scan",
    ),
    "the host": ("The host takes longer to launch the kernel than the device to run it.", HOST),
    _OTHER: ("A term of none of these kinds.", ""),
}
KINDS = {kind: meaning for kind, (meaning, _) in _KINDS.items()}
_KIND_OF_TERM = {term: kind for kind, (_, terms) in _KINDS.items() for term in terms.split()}

FIXED_COSTS = {
    LAUNCH: "The device's fixed cost of a call, with the least time that it works.",
    HOST: "The host's time to launch a call, which counts only where the device is quicker.",
}
CORRECTIONS = {
    "trend": "A smooth function of the features, fitted to what the roofline misses.",
    "trees": "Decision trees, fitted to the sudden jumps that the trend misses.",
    "inherited": "The corrections of the models that this one was adapted from.",
    "serving, floors or bridging": (
        "The change to serving timing, a floor at the chip's peaks, or the bridge from a decode"
        " and a whole prompt to a chunk."
    ),
}
TILING = {
    "m0": "The rows of PpMatmul's tile.",
    "n0": "The columns of PpMatmul's tile.",
    "k0": "The depth of PpMatmul's tile.",
    "m_loop": "PpMatmul's tiles along m.",
    "n_loop": "PpMatmul's tiles along n.",
    "k_loop": "PpMatmul's steps along k.",
    "core_loop": "All of PpMatmul's tiles.",
    "block_dim": "The cores that PpMatmul's tiles occupy.",
    "swizzle_direction": "0 if tiles are taken in bands of rows, and 1 if in bands of columns.",
    "swizzle_count": "The tiles across one such band.",
    "tile_m": "The rows of a tile.",
    "tile_n": "The columns of a tile.",
    "tile_k": "The depth of one step along k.",
    "split_k": "The cores that share one tile, each with a part of k.",
    "tasks": "The pieces of work that the cores share.",
    "waves": "The rounds in which the cores get through the tasks.",
    "step_ka": "The steps of the left operand that a core's L1 buffer holds.",
    "step_kb": "The steps of the weight that a core's L1 buffer holds.",
    "l0c_buffers": "2 if the accumulator is double buffered, and otherwise 1.",
    "a_full_load": "Whether a core's whole share of the left operand stays in L1.",
    "b_full_load": "Whether a core's whole share of the weight stays in L1.",
    "split_k_in_core": "Whether a core walks k in parts, and adds them up in memory.",
    "converted_bytes": "The bytes of unaligned operands that are rewritten before the product.",
    "rows": "The query positions times the heads in one task.",
    "kv_splits": "The parts that a task's keys are cut into, so that more cores have work.",
    "key_step": "The keys that a core takes at a time.",
}
# For the features that have no comment of their own.
_COMMON_FEATURES = {
    "weight_over_l2": "The weight's bytes over the L2 cache's.",
    "kv_over_l2": "The bytes of the keys and values over the L2 cache's.",
    "cache_over_l2": "The KV cache's bytes over the L2 cache's.",
    "keys_over_l2": "The keys' bytes over the L2 cache's.",
    "bytes_over_l2": "The bytes moved over the L2 cache's.",
    "tasks": TILING["tasks"],
    "local_experts": "The experts on this device.",
    "tokens_per_local_expert": "The tokens over the experts on this device.",
    "sequences": "The requests times the value heads, each of which has a state.",
    "bytes_per_rank": "One rank's share of the buffer.",
}
_WORK_IN_PAIRS = "as if each core had two rows in flight"
# Comments that lean on their field's name or on the line above, restated to stand alone.
_RESTATED = {
    "gemm": {
        "rows_us": "Row-wise stages, such as quantising, have a fixed cost for each row.",
        "batch": "The products in one call.",
        "bytes_over_l2": "The bytes of operands and output over the L2 cache's.",
        "output_elements": "The elements of one product's output.",
        "m0": "The rows of a tile: PpMatmul's on Ascend, and a GPU library's elsewhere.",
        "n0": "The columns of that tile.",
        "k0": "The depth of that tile.",
        "waves": "The waves of tiles: under CANN's rules on Ascend, and a GPU's elsewhere.",
        "square_core_use": "What `core_use` would be with tiles of 128 by 128.",
    },
    "moe": {
        "weights_over_l2": "The bytes of the active experts' weights over the L2 cache's.",
        "rows_per_expert": "The mean rows of an active expert.",
        "routed_rows": "The rows that are routed to all devices.",
        "waves": "The waves of tiles in both products.",
    },
    "attention": {
        "core_spill_us": "Empirical: one core draws keys more slowly with several KV heads.",
        "strided_spill_us": "Empirical: the cache of several KV heads, whose keys lie apart.",
        "grouped_fill_us": "Empirical: the units wait longer in a first step with grouped heads.",
        "grouped_steps_us": "Empirical: each step of keys costs more with grouped heads.",
        "keys_seen": "The keys that the average query sees.",
        "query_over_l2": "The bytes of queries and output over the L2 cache's.",
        "kv_splits": TILING["kv_splits"],
    },
    "mla": {"width": "The width of one latent key.", "kv_splits": TILING["kv_splits"]},
    "indexer": {
        "shared_steps_us": "The fixed cost of each step, if cores share out a task's keys.",
        "keys_seen": "The keys that the average query sees.",
    },
    "sparse_attention": {"keys_seen": "The keys that the average query sees, in all branches."},
    "linear_attention": {
        "key_tasks_us": "The fixed cost of each task, if a kernel takes a key head at a time.",
    },
    "elementwise": {
        "spill_us": "Every tensor read or written once more, if they do not fit L2.",
        "paired_waves_us": f"A fixed cost for each wave, {_WORK_IN_PAIRS}.",
        "paired_rows_us": f"The arithmetic, {_WORK_IN_PAIRS}.",
        "waves": "The waves of one row on each core.",
        "paired_waves": "The waves of two rows on each core.",
    },
    "collective": {
        "bulk_hops_us": "The protocol for long messages has a fixed cost for each hop.",
        "link_hops_us": "The latency of the hops over links.",
        "network_hops_us": "The latency of the hops over the network.",
        "two_node_hops_us": "The latency of the hops over links, and of one over the network.",
        "further_hops_us": "The latency of the hops over the network after the first.",
    },
}
_FIELD_VALUE = "The value of this field of the shape."
_COMMENTED_FIELD = re.compile(r"^ +(\w+): float +# (.+)$", re.MULTILINE)


def shown_name(term: str) -> str:
    """Drop the unit from a term's name."""
    return term.removesuffix("_us")


def kind_of(term: str) -> str:
    """Return the kind of a cost, given its shown name."""
    is_addend_of_bytes = term.startswith("traffic_")  # In an op that a user defined.
    return _MEMORY if is_addend_of_bytes else _KIND_OF_TERM.get(term, _OTHER)


def meanings_of(family: Family, names: Iterable[str], record_type: type) -> dict[str, str]:
    """Say what some of a family's terms or features mean. They are of `record_type`."""
    stated = family.meanings if isinstance(family, DefinedFamily) else _comments(record_type)
    known = dict.fromkeys(family.names, _FIELD_VALUE) | _COMMON_FEATURES | dict(stated)
    return {shown_name(name): known.get(name, "") for name in names}


@cache
def _comments(record_type: type) -> dict[str, str]:
    try:
        source = inspect.getsource(record_type)
    except (OSError, TypeError):  # The class was not read from a file.
        return {}
    _, _, module = record_type.__module__.rpartition(".")
    return dict(_COMMENTED_FIELD.findall(source)) | _RESTATED.get(module, {})
