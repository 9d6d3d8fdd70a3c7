"""Turning calls of CANN's kernels, as Ascend's tools record them, into shapes of our ops."""
