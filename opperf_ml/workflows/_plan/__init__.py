"""`plan`: sizing a fleet for traffic, or ranking the splits of some devices as closed loops."""
