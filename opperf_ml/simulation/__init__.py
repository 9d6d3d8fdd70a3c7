"""A load on a virtual clock."""
