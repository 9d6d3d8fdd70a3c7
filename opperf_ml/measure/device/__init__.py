"""The worker's side of measuring: back ends and timers."""
