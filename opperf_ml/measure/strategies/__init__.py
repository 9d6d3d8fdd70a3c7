"""The strategies behind `Sampler`."""
