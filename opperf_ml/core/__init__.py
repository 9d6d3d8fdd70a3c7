"""What every other package builds on. It imports none of them."""
