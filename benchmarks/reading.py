"""Reading large files: a synthetic torch.profiler trace beside Python's json.load, and a CSV beside its tenfold.

Each reader runs on one thread in a process of its own, whose CPU time is taken, so other work disturbs it little.
json.load needs over five times the trace's size in memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LEAST_SPEED_UP = 5
OPS_PER_LAYER = 8

# One op as torch 2.11 writes it with shapes and stacks: a Python frame, the op, two inside it, the launch, the kernel
# and the arrow between those two.
_SPAN = '  {{\n    "ph": "X", "cat": "{}", "name": "{}", "pid": {}, "tid": 7,\n    "ts": {:.3f}, "dur": {:.3f},\n    "args": {{\n      {}\n    }}\n  }},\n'  # noqa: E501
_ARROW = '  {{\n    "ph": "{}", "id": {}, "pid": 0, "tid": 7, "ts": {:.3f},\n    "cat": "ac2g", "name": "ac2g"\n  }},\n'
_OP = (
    '"External id": {0},"Record function id": 0, "Concrete Inputs": ["", "", ""], "Input type": ["c10::BFloat16", '
    '"c10::BFloat16", ""], "Input Strides": [[2048, 1], [2048, 1], []], "Input Dims": [[128, 2048], [{1}, 2048], []], '
    '"Ev Idx": {0}'
)
_KERNEL = (
    '"External id": {0}, "queued": 0, "device": 0, "context": 1, "stream": 7, "correlation": {0}, '
    '"registers per thread": 168, "shared memory": 219300, "blocks per SM": 0.969697, "warps per SM": 11.636364, '
    '"grid": [{1}, 1, 1], "block": [384, 1, 1], "est. achieved occupancy %": 0'
)


def one_op(index: int) -> str:
    start, width, external = 7e12 + 50 * index, 256 << index % OPS_PER_LAYER, 3 * index + 3
    frame = f'"Python parent id": {index}, "Python id": {index + 1}, "Ev Idx": {index}'
    layer = f"nn.Module: Layer_{index // OPS_PER_LAYER % 32}"
    spans = [("python_function", layer, 1, start, 50 * OPS_PER_LAYER - 1, frame)] if index % OPS_PER_LAYER == 0 else []
    spans += [
        ("python_function", f"model.py({index % OPS_PER_LAYER}): forward", 1, start + 1, 40, frame),
        ("cpu_op", "aten::linear", 1, start + 2, 30, _OP.format(external - 2, width)),
        ("cpu_op", "aten::t", 1, start + 3, 2, _OP.format(external - 1, width)),
        ("cpu_op", "aten::mm", 1, start + 6, 20, _OP.format(external, width)),
        ("cuda_runtime", "cudaLaunchKernel", 1, start + 9, 8, f'"External id": {external}, "correlation": {external}'),
        ("kernel", f"gemm_128x{width}", 0, start + 20, 12.5, _KERNEL.format(external, width // 64)),
    ]
    arrows = _ARROW.format("s", external, start + 9) + _ARROW.format("f", external, start + 20)
    return "".join(_SPAN.format(*span) for span in spans) + arrows


def write_trace(path: Path, size: int) -> int:
    """Returns the number of kernels."""
    count = written = 0
    with path.open("w") as file:
        file.write('{\n  "schemaVersion": 1,\n  "traceEvents": [\n')
        while written < size:
            written += file.write(one_op(count))
            count += 1
        file.write('  {"ph": "i", "name": "Record Window End"}\n  ]\n}\n')
    return count


def write_csv(path: Path, rows: int) -> None:
    """Eight devices and 100 columns."""
    header = "OP CODE,OP TYPE,DEVICE ID,HOST START TS,DEVICE KERNEL DURATION [ns],OP TO OP LATENCY [ns]"
    with path.open("w") as file:
        file.write(header + "".join(f",COLUMN {index}" for index in range(94)) + "\r\n")
        for row in range(rows):
            file.write(f"Op{row // 8 % 40},tt_dnn_device,{row % 8},{row + 1},{1000 + row % 97},500{',12345' * 94}\r\n")


def run(code: str, path: Path) -> tuple[float, int, str]:
    """CPU seconds, peak bytes of memory and output of a Python process."""
    with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"reading {path} failed with status {status}; if memory ran out, lower --megabytes")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output


def with_respool(path: Path) -> tuple[float, int, str]:
    code = "import sys; from respool._cli.main import main; sys.exit(main(['report', sys.argv[1]]))"
    return min(run(code, path) for _ in range(3))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the trace (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=50_000, help="of the smaller CSV (default: %(default)s)")
    args = parser.parse_args()
    if min(args.megabytes, args.rows) < 1:
        parser.error("sizes must be 1 or more")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input"
        kernels = write_trace(path, args.megabytes * 10**6)
        size = path.stat().st_size
        ours, memory, output = with_respool(path)
        if f" {kernels} " not in output:
            raise SystemExit(f"expected {kernels} kernels in:\n{output}")
        # Leaving at once spares it the time to free its objects.
        theirs, their_memory, _ = run("import json, os, sys; t = json.load(open(sys.argv[1])); os._exit(0)", path)
        print(f"a trace of {size / 1e6:.0f} MB with {kernels} kernels")
        print(f"  respool report  {ours:6.2f} s  {memory / 1e6:5.0f} MB")
        print(f"  json.load       {theirs:6.2f} s  {their_memory / 1e6:5.0f} MB  {theirs / ours:.1f}x the time")

        times = []
        for rows in (args.rows, 10 * args.rows):
            write_csv(path, rows)
            times.append(with_respool(path)[0])
            print(f"a CSV of {rows} rows, {path.stat().st_size / 1e6:.0f} MB: {times[-1]:.2f} s")
        print(f"  ten times the rows take {times[1] / times[0]:.1f}x the time")
    return int(theirs < LEAST_SPEED_UP * ours or memory >= size)


if __name__ == "__main__":
    sys.exit(main())
