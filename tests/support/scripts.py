"""Warming a model up until it has a script."""

import torch

from tests.support.twins import Twins

# Calls at new sizes before the first that replays: record, record and write the script, verify.
SCRIPT_WARM_UP = 3


def warmed(model, device="cpu", sizes=(5, 6, 7, 8), **options):
    twins = Twins(model, **options)
    for size in sizes:
        twins(torch.randn(size, 8, device=device))
    return twins
