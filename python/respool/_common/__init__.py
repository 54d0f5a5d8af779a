"""Sizes, timing, argument checks, locks and patches, which any other package may use."""
