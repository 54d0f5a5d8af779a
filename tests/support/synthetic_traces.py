"""Synthetic profiler output in the layouts of torch.profiler and of Tenstorrent's ops_perf_results."""

import contextlib
import csv
import io
import json


class CudaTrace:
    """One host thread that launches kernels, each of which starts as soon as it is launched."""

    def __init__(self):
        self.events = []
        self.now = 7_000_000_000_000.0
        self._externals = []
        self._ids = iter(range(1, 1 << 30))

    @contextlib.contextmanager
    def span(self, name, category="cpu_op", **args):
        external = next(self._ids)
        event = {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": 7, "ts": self.now}
        self.events.append(event)
        self.now += 1
        self._externals += [external] * (category == "cpu_op")
        yield
        if category == "cpu_op":
            args["External id"] = self._externals.pop()
        self.now += 1
        event |= {"dur": self.now - event["ts"], "args": args}

    def module(self, name):
        return self.span(f"nn.Module: {name}", "python_function")

    def call(self, name=None):
        """Returns the ids for the kernels. Without a name it is a call of the driver, which a trace leaves out."""
        ids = {"correlation": next(self._ids)} | ({"External id": self._externals[-1]} if self._externals else {})
        if name:
            with self.span(name, "cuda_runtime", **ids):
                pass
        return ids

    def kernel(self, name, duration, ids=None, *, grid=1, stream=7, start=None, category="kernel"):
        args = {"device": 0, "stream": stream} | (ids or self.call("cudaLaunchKernel"))
        args |= {"grid": [grid, 1, 1], "block": [128, 1, 1]} if category == "kernel" else {"bytes": 64}
        start = self.now if start is None else start
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": 0,
                "tid": stream,
                "ts": start,
                "dur": duration,
                "args": args,
            }
        )
        self.now = max(self.now, start + duration)

    def save(self, path):
        events = ",\n".join(map(json.dumps, self.events))
        path.write_text(f'{{"deviceProperties": [{{"name": "Synthetic GPU"}}],\n"traceEvents": [\n{events}\n]}}\n')
        return path


class MarkedTrace(CudaTrace):
    def __init__(self):
        super().__init__()
        self.notes = []

    @contextlib.contextmanager
    def mark(self, kind="scope", scope=0, **note):
        self.notes.append({"kind": kind, "scopes": [scope], **note})
        with self.span(f"respool#{len(self.notes) - 1}"):
            yield

    def section(self, path, **more):
        return {"trace": self.save(path).name, "notes": self.notes, **more}


TENSTORRENT_COLUMNS = [
    "OP CODE", "OP TYPE", "DEVICE ID", "DEVICE ARCH", "ATTRIBUTES", "MATH FIDELITY", "CORE COUNT", "HOST START TS",
    "HOST DURATION [ns]", "OP TO OP LATENCY [ns]", "DEVICE KERNEL DURATION [ns]", "METAL TRACE REPLAY SESSION ID",
    *(f"{tensor}_{field}" for tensor in ("INPUT_0", "INPUT_1", "OUTPUT_0")
      for field in ("W_PAD[LOGICAL]", "Z_PAD[LOGICAL]", "Y_PAD[LOGICAL]", "X_PAD[LOGICAL]", "DATATYPE", "MEMORY")),
]  # fmt: skip


def device_op(name, nanoseconds, *, device=0, gap=500, shapes=((32, 64),), **columns):
    row = {"OP CODE": name, "OP TYPE": "tt_dnn_device", "DEVICE ID": device, "DEVICE ARCH": "blackhole"}
    row |= {"MATH FIDELITY": "HiFi2", "CORE COUNT": 10, "OP TO OP LATENCY [ns]": gap}
    row["DEVICE KERNEL DURATION [ns]"] = nanoseconds
    for tensor, shape in zip(("INPUT_0", "INPUT_1", "OUTPUT_0"), shapes, strict=False):
        row |= {f"{tensor}_{axis}_PAD[LOGICAL]": f"{n}[{n}]" for axis, n in zip("WZYX", (1, 1, *shape), strict=True)}
        row |= {f"{tensor}_DATATYPE": "BFLOAT16", f"{tensor}_MEMORY": "DEV_0_DRAM_INTERLEAVED"}
    return row | columns


def signpost(name):
    return {"OP CODE": name, "OP TYPE": "signpost"}


def tenstorrent_text(rows, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, TENSTORRENT_COLUMNS, delimiter=separator)
    writer.writeheader()
    writer.writerows({"HOST START TS": 1000 + index} | row for index, row in enumerate(rows))
    return text.getvalue()
