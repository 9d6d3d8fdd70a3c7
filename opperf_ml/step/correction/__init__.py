"""Learning from measured steps."""
