"""Drivers: the figure of a batch that decides an operator's size.

The first four are counts, and are the columns of a step's table.
"""

TOKENS = 0  # New tokens in the batch.
MEAN_TOKENS = 1  # The same, as a mean over the data-parallel ranks.
REQUESTS = 2
LOGITS = 3  # Tokens that get logits: all of a decode's, and the last of a prompt's.
EACH_REQUEST = 4  # No count: every request's own lengths matter, as they do to attention.
