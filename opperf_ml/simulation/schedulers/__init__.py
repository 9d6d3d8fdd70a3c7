"""Ways of batching requests. Each is a `Scheduler` in a file of its own."""
