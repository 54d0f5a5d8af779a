"""FLOPs agree with torch's own counter, or are said to be unknown."""

import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import respool
from tests.support.reports import findings, modules, sections
from tests.support.synthetic_traces import CudaTrace, device_op, tenstorrent_text


class Einsum(nn.Module):
    def forward(self, x):
        return torch.einsum("bij,bkj->bik", x, x)


class Broadcast(nn.Module):
    def forward(self, x):
        return x[:, None] @ x[None].mT


CONVOLUTIONS = {
    "strided": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1), (2, 4, 9, 9)),
    "same": (lambda: nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=4), (2, 4, 9, 9)),
    "causal": (lambda: nn.Conv1d(4, 4, 4, padding=3, groups=4), (2, 4, 2)),
    "unbatched": (lambda: nn.Conv1d(4, 5, 3), (4, 9)),
    "volume": (lambda: nn.Conv3d(2, 3, (1, 2, 3), stride=(1, 2, 1)), (1, 2, 4, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
    "upsampling": (lambda: nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1), (2, 4, 9, 9)),
}
COMPOSITES = {
    "einsum": (Einsum, (2, 3, 5)),
    "broadcast": (Broadcast, (2, 3, 5)),
    "gru": (lambda: nn.GRU(5, 4), (3, 2, 5)),
}


def counted(run):
    with FlopCounterMode(display=False) as counter:
        run()
    assert counter.get_total_flops() > 0
    return pytest.approx(counter.get_total_flops())


def traced(run, path, record_shapes=True):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=record_shapes, acc_events=True) as profiler:
        run()
    profiler.export_chrome_trace(str(path))
    return path


@pytest.mark.parametrize("case", CONVOLUTIONS | COMPOSITES)
def test_a_traces_forward_pass(read, tmp_path, case):
    build, shape = (CONVOLUTIONS | COMPOSITES)[case]
    model, x = build(), torch.ones(shape)
    section = read(traced(lambda: model(x), tmp_path / "trace.json"))["sections"]["all"]
    assert section["flops"] == counted(lambda: model(x))


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("input_grad", [False, True])
def test_a_traces_backward_pass(read, tmp_path, layer, input_grad):
    model, x = layer(4, 6, 3, stride=2), torch.ones(2, 4, 9, 9, requires_grad=input_grad)

    @torch.enable_grad()
    def step():
        model(x).sum().backward()

    assert read(traced(step, tmp_path / "trace.json"))["sections"]["all"]["flops"] == counted(step)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_profiles_convolution(case):
    build, shape = CONVOLUTIONS[case]
    model, x = build(), torch.ones(shape)
    expected = counted(lambda: model(x))
    found = sections(respool.profile(model, x))
    assert (found["eager"]["flops"], found["replay"]["flops"], found["replay"]["fallback_us"]) == (
        expected,
        expected,
        0,
    )


def test_a_profile_gives_no_sum_over_an_op_that_it_cannot_count():
    section = sections(respool.profile(nn.Sequential(nn.Linear(5, 5), Einsum()), torch.ones(2, 3, 5)))["eager"]
    assert (section["flops"], modules(section)["0"]["flops"]) == (None, pytest.approx(2 * 6 * 5 * 5))
    assert "aten::einsum" in findings(section, "unknown_flops")[0]["text"]


@pytest.mark.parametrize(
    ("op", "dims", "cause"),
    [
        ("aten::conv2d", [[1, 3, 8, 8], [4, 3, 3, 3]], "lacks their strides"),
        ("aten::bmm", None, "lacks their shapes"),
        ("mylib::paged_attention", [[2, 8], [2, 8]], "no formula"),
    ],
)
def test_a_part_never_passes_for_the_sum(read, tmp_path, op, dims, cause):
    trace = CudaTrace()
    with trace.module("known"), trace.span("aten::mm", **{"Input Dims": [[4, 8], [8, 2]]}):
        trace.kernel("gemm", 1)
    with trace.module("other"), trace.span(op, **({"Input Dims": dims} if dims else {})):
        trace.kernel("work", 9)
    report = read(trace.save(tmp_path / "trace.json"))
    section = report["sections"]["all"]
    assert {path: row["flops"] for path, row in modules(section).items()} == {"": None, "known": 128, "other": None}
    [finding] = findings(section, "unknown_flops")
    assert section["flops"] is None and op in finding["text"] and cause in finding["text"]
    (tmp_path / "again.json").write_text(json.dumps(report))
    assert read(tmp_path / "again.json") == report


def test_a_trace_without_shapes_has_no_flops(read, tmp_path):
    model, x = nn.Conv1d(4, 5, 3), torch.ones(4, 9)
    section = read(traced(lambda: model(x), tmp_path / "trace.json", record_shapes=False))["sections"]["all"]
    assert section["flops"] is None and not findings(section, "unknown_flops")


@pytest.mark.parametrize(("op", "cause"), [("SparseMatmul", "no formula"), ("Conv2d", "lacks their shapes")])
def test_a_tenstorrent_op_that_cannot_be_counted(read, tmp_path, op, cause):
    rows = [device_op(name, 1000, shapes=((32, 64), (64, 128), (32, 128))) for name in ("Matmul", op)]
    (tmp_path / "ops.csv").write_text(tenstorrent_text(rows))
    section = read(tmp_path / "ops.csv")["sections"]["all"]
    assert {row["name"]: row["flops"] for row in section["operators"]} == {"Matmul": 2 * 32 * 64 * 128, op: None}
    assert section["flops"] is None and cause in findings(section, "unknown_flops")[0]["text"]
