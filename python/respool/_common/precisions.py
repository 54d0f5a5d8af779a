"""The precisions' names, for modules that must not import torch too."""

PRECISIONS = ("exact", "strict", "fast")  # numbered as the engine knows them
