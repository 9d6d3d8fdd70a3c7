"""The theory grid, and the strategies that choose from it."""
