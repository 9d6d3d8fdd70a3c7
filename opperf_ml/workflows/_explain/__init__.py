"""`explain`: what limits a kernel, and every intermediate behind its prediction."""
