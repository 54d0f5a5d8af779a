"""Loading a checkpoint: respool.load_weights beside safetensors.torch.load_file, to the CPU and to a GPU.

The file holds a stack of bfloat16 transformer blocks and is in the page cache, unless --cold is given. In every round
each way runs twice in a row, and the columns are the medians of the first and of the second runs. They differ where
memory that has not been used lately is slow to get, as in a virtual machine that returns free pages to its host.

respool's time includes checking the checkpoint against a meta model and putting the tensors into it, whereas load_file
only returns a dict. GPU times end with a synchronisation, and all ways reuse the blocks that torch's allocator has
cached. One load by respool comes before the rounds: it starts the device, and its bits are compared with load_file's.

On the CPU, load_file maps the file and reads nothing, as respool does with mmap=True. The further rows put its tensors
into the model, touch each page once, which the first forward would otherwise pay for, or make tensors that no longer
depend on the file, as respool's by default do.

The exit status is 1 if the bits differ.
"""

import argparse
import inspect
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import respool
from benchmarks.host_bound import positive
from respool._common.measure import device_name

WIDTH = 2048
BLOCK_BYTES = 12 * WIDTH * WIDTH * 2


def build(blocks: int) -> nn.Module:
    with torch.device("meta"):
        layers = (nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, dtype=torch.bfloat16) for _ in range(blocks))
        return nn.Sequential(*layers)


def write(model: nn.Module, path: Path) -> None:
    noise = torch.randn(4 * WIDTH * WIDTH + 4096).bfloat16()
    state = model.state_dict().items()
    save_file({name: noise[i % 4096 :][: t.numel()].view(t.shape).clone() for i, (name, t) in enumerate(state)}, path)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touched(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for tensor in tensors.values():
        tensor.view(-1).view(torch.uint8)[::4096].max()
    return tensors


def ways(model: nn.Module, path: Path, device: str) -> dict[str, Callable[[], object]]:
    found: dict[str, Callable[[], object]] = {
        "respool.load_weights": lambda: respool.load_weights(model, path, device, progress=False),
        "load_file": lambda: load_file(path, device),
    }
    if device == "cpu":
        found["respool.load_weights, mmap"] = lambda: respool.load_weights(model, path, device, mmap=True)
        found["load_file, load_state_dict"] = lambda: model.load_state_dict(load_file(path), assign=True)
        found["load_file, pages touched"] = lambda: touched(load_file(path))
        found["load_file, cloned"] = lambda: {name: tensor.clone() for name, tensor in load_file(path).items()}
    if "backend" in inspect.signature(load_file).parameters:
        found['load_file(backend="pread")'] = lambda: load_file(path, device, backend="pread")
    return found


def same_bits(model: nn.Module, path: Path, device: str) -> bool:
    state = respool.load_weights(model, path, device, progress=False).state_dict()
    respool.to_meta(model)
    expected = load_file(path, device)
    return all(
        torch.equal(tensor.view(torch.int16), expected[name].view(torch.int16)) for name, tensor in state.items()
    )


def compare(model: nn.Module, path: Path, device: str, rounds: int, cold: bool) -> None:
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        for name, load in ways(model, path, device).items():
            for _ in range(2):
                if cold:
                    evict(path)
                start = time.perf_counter()
                result = load()
                if device != "cpu":
                    torch.cuda.synchronize()
                times.setdefault(name, []).append(time.perf_counter() - start)
                del result
                respool.to_meta(model)
    print(f"{'to ' + device_name(torch.device(device)):32}{'first':>8}{'second':>12}")
    for name, runs in times.items():
        first, second = statistics.median(runs[::2]), statistics.median(runs[1::2])
        print(f"  {name:30}{first * 1e3:8.1f} ms {second * 1e3:8.1f} ms {path.stat().st_size / second / 1e9:6.1f} GB/s")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.loading", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=positive, default=2000, help="the file's size (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=5, help="rounds (default: %(default)s)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="only this one")
    parser.add_argument("--cold", action="store_true", help="drop the file from the page cache before each load")
    parser.add_argument("--folder", help="where to write the file (default: the temporary folder)")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")

    devices = [args.device] if args.device else ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    model = build(max(1, round(args.megabytes * 1e6 / BLOCK_BYTES)))
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder, "model.safetensors")
        write(model, path)
        state = "cold" if args.cold else "cached"
        print(
            f"{path.stat().st_size / 1e9:.2f} GB in {len(model.state_dict())} tensors, {state}; "
            f"torch {torch.__version__} on {torch.get_num_threads()} threads, safetensors {safetensors.__version__}"
        )
        same = [same_bits(model, path, device) for device in devices]
        for device in devices:
            compare(model, path, device, args.rounds, args.cold)
    print(f"bits {'equal' if all(same) else 'differ'}")
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main())
