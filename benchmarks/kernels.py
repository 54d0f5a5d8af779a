"""Each named kernel as a share of the bandwidth of a plain copy, beside its peers.

A kernel's traffic is the size of its arguments and its result, each counted once. `aten` is the kernel's definition,
or F.rms_norm where that is faster. The exit status is 1 if respool's bits differ from the definition's.
"""

import argparse
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from respool import kernels
from respool._common.measure import device_name
from respool.kernels import _adapters, _definitions, _dispatch
from respool.kernels._catalog import KERNELS

PEERS = ["aten", "compile", "liger", "kitchen"]
NAMES = [kernel.name for kernel in KERNELS]
CASES = [*NAMES, "scale_shift:frames", "swiglu:packed", "rope:halves"]
HEAD = 128
ROUNDS, CALLS = {"cpu": 3, "cuda": 25}, 10

Call = Callable[[], Tensor]


def arguments_of(case: str, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """By name, in the order of the kernel's operator."""

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    frames = math.gcd(rows, 21)
    x = random(1, rows, width)
    heads = x.unflatten(-1, (-1, HEAD))
    modulation = dict(x=x, scale=random(1, 1, width), shift=random(1, 1, width))
    tables = {name: random(1, rows, 1, HEAD // 2, dtype=torch.float32) for name in ("cos", "sin")}
    by_frame = {name: random(1, frames, width) for name in ("scale", "shift")}
    makers: dict[str, Callable[[], dict[str, Any]]] = {
        "rms_norm": lambda: dict(x=x, weight=random(width), eps=1e-6),
        "layer_norm_modulate": lambda: dict(**modulation, weight=None, bias=None, eps=1e-6, segments=None),
        "rms_norm_modulate": lambda: dict(**modulation, weight=None, eps=1e-6, segments=None),
        "scale_shift": lambda: dict(**modulation, segments=None),
        "scale_shift:frames": lambda: dict(x=x, **by_frame, segments=(rows // frames,)),
        "gated_residual": lambda: dict(x=x, update=random(*x.shape), gate=random(1, 1, width), segments=None),
        "swiglu": lambda: dict(x=x, up=random(*x.shape)),
        "swiglu:packed": lambda: dict(zip(("x", "up"), random(1, rows, 2 * width).chunk(2, -1), strict=True)),
        "geglu": lambda: dict(x=x, up=random(*x.shape), approximate="tanh"),
        "rope": lambda: dict(x=heads, **tables, interleaved=True),
        "rope:halves": lambda: dict(x=heads, **{name: t.to(dtype) for name, t in tables.items()}, interleaved=False),
        "rms_norm_rope": lambda: dict(x=heads, weight=random(HEAD), **tables, interleaved=True, eps=1e-6),
        "group_norm_silu": lambda: dict(
            x=x.view(frames, width, -1), groups=32, weight=random(width), bias=random(width), eps=1e-5
        ),
    }
    return makers[case]()


def microseconds(calls: list[Call], device: torch.device) -> list[float]:
    """For each, the median over rounds of calls that are issued back to back. They take turns, since clocks drift."""

    def one_round(call: Call) -> float:
        if device.type != "cuda":
            started = time.perf_counter()
            for _ in range(CALLS):
                call()
            return (time.perf_counter() - started) * 1e6 / CALLS
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # keeps the device busy while the first timed call is issued
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / CALLS

    rounds = [[one_round(call) for call in calls] for _ in range(ROUNDS[device.type])]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def peer_calls(peer: str, name: str, arguments: dict[str, Any]) -> list[Call]:
    """The ways in which a peer can compute this, without respool's dispatch around them."""
    values, x = tuple(arguments.values()), arguments["x"]
    definition = getattr(_definitions, name)
    if peer == "aten":
        fused = [lambda: F.rms_norm(x, x.shape[-1:], *values[1:])] if name == "rms_norm" else []
        return [lambda: definition(*values), *fused]
    if peer == "compile":
        torch.compiler.reset()
        return [functools.partial(torch.compile(definition, dynamic=False, fullgraph=True), *values)]

    family = "triton" if peer == "liger" else peer
    adapters = [a for a in _adapters.ADAPTERS if (a.family, a.kernel.name) == (family, name) and a.supports(*values)]
    if not x.is_cuda or not adapters:
        return []
    if not name.endswith("rope"):
        return [functools.partial(adapters[0].function, *values)]
    # Its own users keep the tables in its form, so converting them is not timed.
    import comfy_kitchen

    matrices = _adapters.rotation_matrices(x, arguments["cos"], arguments["sin"], arguments["interleaved"])
    suffix = "1" if arguments["interleaved"] else "_split_half1"
    if name == "rope":
        return [functools.partial(getattr(comfy_kitchen, "apply_rope" + suffix), x, matrices)]
    return [functools.partial(getattr(comfy_kitchen, "rms_rope" + suffix), x, matrices, arguments["weight"])]


def measure(case: str, arguments: dict[str, Any], options: argparse.Namespace, copy_rate: float) -> bool:
    """Prints one row. Returns whether the bits are the definition's."""
    name, x = case.partition(":")[0], arguments["x"]
    traffic = x.nbytes + sum(value.nbytes for value in arguments.values() if isinstance(value, Tensor))

    ours = functools.partial(getattr(kernels, name), **arguments)
    _dispatch.engine().forget_plans()
    for _ in range(3):  # record, verify, replay
        result = ours()
    plan = _dispatch.engine().describe_last()
    same = torch.equal(result.view(torch.uint8), getattr(_definitions, name)(*arguments.values()).view(torch.uint8))
    if options.in_place:
        ours = functools.partial(getattr(kernels, name + "_"), **arguments)
        ours(), ours(), ours()
        plan = _dispatch.engine().describe_last()
    cells = [case, f"{plan['steps']} ({plan['fused']})" if plan else "no plan", "equal" if same else "DIFFER"]
    ways, absent = [("respool", ours)], {}
    for peer in options.peers:
        try:
            for call in peer_calls(peer, name, arguments):
                call()
                ways.append((peer, call))
        except Exception as error:  # one broken peer should not cost the whole table
            print(f"{peer} fails on {case}: {error!r:.300}", file=sys.stderr)
            absent[peer] = "fails"
    times = microseconds([call for _, call in ways], x.device)
    for runner in ("respool", *options.peers):
        best = min((each for (whose, _), each in zip(ways, times, strict=True) if whose == runner), default=None)
        cells.append(f"{best:.1f} µs, {traffic / best / copy_rate:.0%}" if best else absent.get(runner, "-"))
    print("|", " | ".join(cells), "|", flush=True)
    return same


def shape(text: str) -> tuple[int, int]:
    rows, _, width = text.partition("x")
    if not (rows.isdecimal() and width.isdecimal() and int(rows) and int(width)) or int(width) % HEAD:
        raise argparse.ArgumentTypeError(f"expected ROWSxWIDTH with a width that is a multiple of {HEAD}, got {text}")
    return int(rows), int(width)


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--kernels", nargs="+", choices=CASES, default=NAMES, help="default: those without a colon")
    parser.add_argument("--shapes", nargs="+", type=shape, default=[(32760, 1536), (32760, 4096)], metavar="ROWSxWIDTH")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--in-place", action="store_true", help="time respool's in-place twins")
    options = parser.parse_args(argv)
    if not _dispatch.engine():
        parser.error("there is no engine to measure. Run `respool doctor`.")
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)

    all_same = True
    for rows, width in options.shapes:
        source = torch.randn(rows, width, dtype=dtype, device=device)
        (copy_time,) = microseconds([functools.partial(torch.empty_like(source).copy_, source)], device)
        copy_rate = 2 * source.nbytes / copy_time
        print(f"\n{rows}x{width} {options.dtype} ({device_name(device)}; torch {torch.__version__})")
        print(f"A copy takes {copy_time:.1f} µs: {copy_rate / 1e3:.0f} GB/s.\n")
        columns = ["kernel", "steps (fused)", "bits", "respool", *options.peers]
        print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
        for case in options.kernels:
            all_same &= measure(case, arguments_of(case, rows, width, dtype, device), options, copy_rate)
    return int(not all_same)


if __name__ == "__main__":
    sys.exit(main())
