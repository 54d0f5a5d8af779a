"""The host's memory, as this process may use it."""

import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The most that budgets pin by default. Under WSL2 pinned memory also counts against what Windows lets the GPU share.
_PINNED_SHARE = 0.6
_PINNED_SHARE_UNDER_WSL = 0.3
_LEFT_FREE = 0.1

ROOT = Path("/")


class HostMemory(NamedTuple):
    available: int  # with the cache of files, which the system can give up
    total: int


def host_memory() -> HostMemory:
    """The machine's, within the limits of the process's cgroup and of those above it."""
    fields = _fields(ROOT / "proc/meminfo")
    limits = [HostMemory(fields["MemAvailable:"] << 10, fields["MemTotal:"] << 10), *_cgroup_limits()]
    return HostMemory(max(0, min(limit.available for limit in limits)), min(limit.total for limit in limits))


def default_pin_limit(held: int, pinned: int) -> int:
    """For weights of which `held` bytes are already in memory, while other budgets have `pinned` bytes."""
    available, total = host_memory()
    share = _PINNED_SHARE_UNDER_WSL if "microsoft" in platform.release().lower() else _PINNED_SHARE
    return max(0, int(min(share * total - pinned, available + held - _LEFT_FREE * total)))


def _fields(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}


def _cgroup_limits() -> Iterator[HostMemory]:
    membership = ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, limits, usage, prefix = "", ["memory.max", "memory.high"], "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limits, usage, prefix = "memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"
        else:
            continue
        # A container may see only its own cgroup, at the top.
        for group in (Path(path), *Path(path).parents):
            folder = ROOT / "sys/fs/cgroup" / mount / group.relative_to("/")
            try:
                texts = [(folder / name).read_text().strip() for name in limits]
                used, counts = int((folder / usage).read_text()), _fields(folder / "memory.stat")
            except OSError:
                continue
            used -= counts.get(f"{prefix}active_file", 0) + counts.get(f"{prefix}inactive_file", 0)
            yield from (HostMemory(int(text) - used, int(text)) for text in texts if text != "max")
