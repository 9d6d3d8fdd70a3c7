"""The sampler's side of measuring: planning, dispatch and the workers."""
