"""From a batch to the time of its step."""
