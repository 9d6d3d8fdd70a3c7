"""Reading a pasted `vllm serve` line. It is parsed, and nothing in it is ever run."""
