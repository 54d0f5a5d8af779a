"""A progress bar for bytes, on standard error."""

import sys
import time

_WIDTH = 24


class ProgressBar:
    def __init__(self, title: str) -> None:
        self._title = title
        self._start = time.monotonic()
        self._drawn = False

    def __call__(self, done: int, total: int) -> None:
        share = done / total if total else 1.0
        unit, scale = ("GB", 1e9) if total >= 1e9 else ("MB", 1e6)
        rate = done / max(time.monotonic() - self._start, 1e-6) / 1e9
        bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH, ".")
        amount = f"{done / scale:.1f}/{total / scale:.1f} {unit}"
        print(f"\r{self._title} [{bar}] {int(share * 100):3}% {amount} {rate:5.2f} GB/s", end="", file=sys.stderr)
        sys.stderr.flush()
        self._drawn = True

    def close(self) -> None:
        if self._drawn:
            print(file=sys.stderr, flush=True)
