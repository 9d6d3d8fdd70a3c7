"""What sizes an operator."""

# The first four are the columns of a step's table. MEAN_TOKENS is over the data-parallel ranks.
TOKENS, MEAN_TOKENS, REQUESTS, LOGITS, EACH_REQUEST = range(5)
