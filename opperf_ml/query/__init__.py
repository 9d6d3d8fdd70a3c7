"""The compiled path from a shape to an answer."""
