"""Finds the arguments that a compiled Triton kernel may store through, from the text of its IR.

Each pointer is followed through the ops that are known to read through it or to hand it on. Any other use counts as a
store, so an op that is new to this module only costs speed.
"""

import re
from collections import defaultdict

_VALUE = r"%[\w$.-]+(?:#\d+)?"
_OP = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)(.*)')
_READS = {"tt.load", "tt.descriptor_load", "tt.func"}
_HANDS_ON = {"tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.bitcast"}
_HANDS_ON |= {"tt.advance", "tt.make_tensor_ptr", "tt.make_tensor_descriptor", "arith.select"}


def written_parameters(ir: str) -> set[int] | None:
    """By their positions in the IR. None if the kernel may reach other memory, or print."""
    if "tt.int_to_ptr" in ir or "tt.print" in ir:
        return None
    sources, pending = _data_flow(ir)
    reached = set(pending)
    while pending:
        new = sources[pending.pop()] - reached
        reached |= new
        pending += new
    header = next(line for line in ir.splitlines() if line.lstrip().startswith("tt.func public"))
    return {position for position, name in enumerate(re.findall(f"({_VALUE}):", header)) if name in reached}


def _data_flow(ir: str) -> tuple[dict[str, set[str]], list[str]]:
    """What each value may be made from, and the values that may be stored through. Names that two scopes share mix."""
    sources: dict[str, set[str]] = defaultdict(set)
    stored = []
    regions: list[tuple[int, list[list[str]] | None]] = []  # the indent, and where each yielded value goes
    for line in ir.splitlines():
        if not (match := _OP.fullmatch(line.strip())):
            continue
        results, name, operands = _results(match[1] or ""), match[2], re.findall(_VALUE, match[3])
        indent = len(line) - len(line.lstrip())
        while regions and regions[-1][0] >= indent:
            regions.pop()
        outer, own = regions[-1][1] if regions else None, None
        if name == "scf.for":
            carried = re.findall(f"({_VALUE}) = ({_VALUE})", match[3].partition("iter_args")[2])
            own = [[result, inner] for result, (inner, _) in zip(results, carried, strict=True)]
            _hand_on(sources, own, [first for _, first in carried])
        elif name == "scf.if":
            own = [[result] for result in results]
        elif name == "scf.yield" and outer is not None:
            _hand_on(sources, outer, operands)
        elif name in _HANDS_ON:
            sources[results[0]].update(operands)
        elif name not in _READS:
            stored += operands
        regions.append((indent, own))
    return sources, stored


def _results(text: str) -> list[str]:
    groups = [group.strip().partition(":") for group in text.split(",") if group]
    return [f"{name}#{k}" if count else name for name, _, count in groups for k in range(int(count or 1))]


def _hand_on(sources: dict[str, set[str]], targets: list[list[str]], values: list[str]) -> None:
    for names, value in zip(targets, values, strict=True):
        for name in names:
            sources[name].add(value)
