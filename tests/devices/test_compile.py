"""torch.compile under respool's default device."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import respool
from tests.support.factories import installed, where


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


class Backend:
    """Keeps the devices that each graph names, by which the compiler's caches tell graphs apart."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        self.graphs.append({str(node.kwargs["device"]) for node in module.graph.nodes if "device" in node.kwargs})
        return module


def make(x):
    made = torch.ones(3)
    return x + 1, made * 2, made.device.type  # the last is a constant of the compiled code


def devices_of(compiled):
    _, made, name = compiled(torch.ones(2, device="cpu"))
    return {made.device.type, name}


def test_each_default_has_its_own_graph_which_is_reused():
    backend = Backend()
    compiled = torch.compile(make, backend=backend, fullgraph=True)
    for _ in range(2):
        assert devices_of(compiled) == {"cpu"}
        for device in ("meta", "cpu"):
            with respool.default_device(device):
                before = installed()
                assert devices_of(compiled) == {device}
                assert installed() == before and where() == device
    assert backend.graphs == [set(), {"meta"}, {"cpu"}]


def test_a_thread_does_not_get_the_graph_of_anothers_default():
    backend = Backend()
    compiled = torch.compile(make, backend=backend, fullgraph=True)
    with respool.default_device("meta"), ThreadPoolExecutor(1) as pool:
        assert devices_of(compiled) == {"meta"}
        assert pool.submit(devices_of, compiled).result() == {"cpu"}
    assert backend.graphs == [{"meta"}, set()]


def test_it_holds_across_graph_breaks_and_ends_with_an_error():
    @torch.compiler.disable
    def outside(fail):
        if fail:
            raise KeyError
        return torch.ones(1)

    backend = Backend()

    @torch.compile(backend=backend)
    def broken(fail):
        return torch.zeros(1) + 1, outside(fail), torch.zeros(1) + 2

    with respool.default_device("meta"):
        before = installed()
        assert all(made.is_meta for made in broken(False))
        with pytest.raises(KeyError):
            broken(True)
        assert installed() == before
    assert backend.graphs and all(graph == {"meta"} for graph in backend.graphs)


@pytest.mark.filterwarnings("ignore:Dynamo detected")
def test_a_block_inside_compiled_code():
    backend = Backend()

    @torch.compile(backend=backend)
    def choose(device):
        with respool.default_device(device):
            inside = devices_of(make)
        return inside, devices_of(make)

    assert choose("meta") == ({"meta"}, {"cpu"})
    with respool.default_device("meta"):
        assert choose(None) == ({"cpu"}, {"meta"})
    assert backend.graphs


def test_an_inner_default_of_torchs_holds():
    compiled = torch.compile(make, backend="eager", fullgraph=True)
    with respool.default_device("meta"), torch.device("cpu"):
        assert devices_of(compiled) == {"cpu"}


def test_a_lowered_graph_follows_the_default(device):
    compiled = torch.compile(make, backend="aot_eager", fullgraph=True)
    for default in (device, "meta", device):
        with respool.default_device(default):
            assert devices_of(compiled) == {default}
