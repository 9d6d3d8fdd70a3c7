"""The few groups into which a step's operators are gathered when they are shown."""

PRODUCTS = "matrix products"
ATTENTION = "attention"
EXPERTS = "experts"
VECTOR = "vector kernels"
COMMUNICATION = "communication"

_GROUP_OF_OP = {
    "gemm": PRODUCTS,
    "grouped_gemm": EXPERTS,
    "moe": EXPERTS,
    "attention": ATTENTION,
    "mla": ATTENTION,
    "indexer": ATTENTION,
    "sparse_attention": ATTENTION,
    "linear_attention": ATTENTION,
    "elementwise": VECTOR,
    "collective": COMMUNICATION,
}


def group_of(op: str) -> str:
    """Return an op's group. An op that is in none is a group of its own."""
    return _GROUP_OF_OP.get(op, op)
