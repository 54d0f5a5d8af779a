"""default_device and keep_default_device, beside torch's own default."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn, zeros
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import _device_constructors

import respool
from tests.support.checkpoints import save
from tests.support.factories import CALLS, factory_named, installed, where

pytestmark = pytest.mark.filterwarnings("ignore:torch.range is deprecated", "ignore:Sparse ", "ignore:.*nested tensors")


@contextmanager
def set_default(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


class Bystander(TorchFunctionMode):
    def __init__(self):
        self.keywords = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.keywords.append(dict(kwargs or {}))
        return func(*args, **(kwargs or {}))


def outcome(call, *blocks, **given):
    """All of the tensor that it makes, or its error: some factories do not support some devices."""
    torch.manual_seed(0)
    outer, inner = (*blocks, nullcontext(), nullcontext())[:2]
    try:
        with outer, inner:
            made = call(**given)
    except RuntimeError as error:
        return type(error), str(error)
    values = None if made.is_meta or made.is_quantized else made.to_dense().tolist()
    return made.device, made.dtype, made.layout, made.shape, made.requires_grad, values


def test_the_calls_cover_torchs_list():
    assert {factory_named(name) for name in CALLS} | {torch.nested.nested_tensor} == _device_constructors()


@pytest.mark.parametrize("default", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CALLS)
def test_a_factory_gives_what_torchs_default_and_an_explicit_device_give(name, default):
    call = CALLS[name]
    for given in ({}, {"device": None}, {"device": "cpu"}):
        explicit = outcome(call, device=given.get("device") or default)
        assert outcome(call, respool.default_device(default), **given) == explicit
        assert outcome(call, respool.default_device(default), Bystander(), **given) == explicit
        if name != "torch.range":  # torch lists it, but its default misses it
            assert outcome(call, set_default(default), **given) == explicit
    if name != "torch.empty_quantized":
        assert outcome(call, respool.default_device(default))[0].type == default


def test_nested_tensor_is_left_alone_as_torch_leaves_it():
    parts = [torch.ones(2), torch.ones(3)]
    for block in (respool.default_device, set_default):
        with block("meta"):
            assert torch.nested.nested_tensor(parts).device.type == "cpu"


def test_earlier_references_follow_it_and_keep_their_identity_and_hash():
    table = {zeros: "found"}
    x = torch.ones(2)
    with respool.default_device("meta"):
        assert all(zeros(1).is_meta for _ in range(100))  # also once the interpreter has specialised the call
        assert next(map(zeros, [1])).is_meta and nn.Linear(2, 2).weight.is_meta
        assert torch.zeros is zeros and table[torch.zeros] == "found"
        assert not torch.zeros_like(x).is_meta and not x.new_ones(1).is_meta
        assert not _get_current_function_mode_stack() and not torch.overrides.has_torch_function((x,))


def test_the_callers_keywords_are_not_changed():
    keywords = {"dtype": torch.int8}
    with respool.default_device("meta"):
        assert torch.ones(1, **keywords).is_meta
    assert keywords == {"dtype": torch.int8}


@pytest.mark.parametrize("outer", [respool.default_device, torch.device, set_default])
@pytest.mark.parametrize("inner", [respool.default_device, torch.device])
@pytest.mark.parametrize(("first", "second"), [("meta", "cpu"), ("cpu", "meta")])
def test_the_innermost_default_holds(outer, inner, first, second):
    with outer(first):
        before = installed()
        with inner(second):
            assert where() == torch.get_default_device().type == second
        assert where() == torch.get_default_device().type == first
        assert installed() == before


@pytest.mark.parametrize("outer", [respool.default_device, torch.device, set_default])
def test_none_suspends_any_default_and_no_other_mode(outer):
    with outer("meta"), Bystander() as mode, torch.device("meta"):
        before = installed()
        with respool.default_device(None):
            assert where() == torch.get_default_device().type == "cpu"
            assert _get_current_function_mode_stack() == [mode]
        assert where() == "meta" and installed() == before


def test_other_modes_see_the_call_as_it_was_written():
    with respool.default_device("meta"), Bystander() as mode:
        made = torch.ones(1)
    assert made.is_meta and mode.keywords == [{}]


def test_set_default_device_takes_over_until_the_block_ends():
    with respool.default_device("meta"):
        with respool.default_device("meta"):
            torch.set_default_device(None)
            assert where() == "cpu"
        with respool.default_device("cpu"):
            torch.set_default_device("meta")
            assert where() == "meta"
            torch.set_default_device("cpu")
        assert where() == "meta"


@pytest.mark.parametrize("outer", [nullcontext, respool.default_device, torch.device, set_default])
@pytest.mark.parametrize("changed", ["cpu", "meta", None])
def test_keep_puts_the_default_back(outer, changed):
    with outer("meta"):
        before = where(), installed()
        with pytest.raises(KeyError), respool.keep_default_device():
            assert (where(), installed()) == before
            torch.set_default_device(changed)
            # In torch 2.10, a `with torch.device(...)` block outranks a default that is set inside it.
            block_wins = outer is torch.device and (changed is None or torch.__version__ < (2, 11))
            assert where() == ("meta" if block_wins else changed or "cpu")
            raise KeyError
        assert (where(), installed()) == before


def test_an_error_leaves_the_block_with_torchs_own_message():
    before = installed()
    with pytest.raises(RuntimeError, match="negative dimension"), respool.default_device("meta"):
        assert installed() != before
        torch.empty(-1)
    assert where() == "cpu"


def test_it_decorates():
    assert respool.default_device("meta")(where)() == "meta"


def test_each_thread_has_its_own():
    together = threading.Barrier(4, timeout=60)

    def work(device):
        found = set()
        for _ in range(20):
            with respool.default_device(device) if device else nullcontext():
                together.wait()
                found.add(where())
        return found

    with respool.default_device("meta"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, ["meta", None, "cpu", "meta"])) == [{"meta"}, {"cpu"}, {"cpu"}, {"meta"}]


def test_leaving_on_another_thread_is_refused():
    with respool.keep_default_device(), ThreadPoolExecutor(1) as pool:
        block = respool.default_device("meta")
        block.__enter__()
        with pytest.raises(RuntimeError, match="on the thread that entered it"):
            pool.submit(block.__exit__, None, None, None).result()
        assert pool.submit(where).result() == "cpu"


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("cdua", ValueError, "'cdua' is not a device"),
        ("", ValueError, "'' is not a device"),
        ("cuda:99", ValueError, "there is no device 'cuda:99': torch sees"),
        ("xla", ValueError, "torch cannot make a tensor on 'xla'"),
        (True, TypeError, "takes a string, an index, a torch.device or None, not True"),
        (torch.float32, TypeError, "not torch.float32"),
    ],
)
def test_a_bad_device_fails_on_entry(device, error, message):
    with pytest.raises(error, match=message), respool.default_device(device):
        pytest.fail("the body ran")


def test_meta_init_and_load_weights_follow_it(device, tmp_path):
    source = nn.Linear(3, 3)
    path = save(source, tmp_path / "model.safetensors")
    with respool.default_device("meta"), respool.meta_init():
        assert nn.BatchNorm1d(2).running_mean.is_meta
    with respool.default_device(device):
        with respool.meta_init():
            model, norm = nn.Linear(3, 3), nn.BatchNorm1d(2)
        assert model.weight.is_meta and norm.running_mean.device.type == device
        respool.load_weights(model, path)
    assert model.weight.device.type == device and torch.equal(model.weight.cpu(), source.weight)


@pytest.mark.gpu
def test_an_index_names_a_gpu():
    with respool.default_device(0):
        assert torch.ones(1).device == torch.get_default_device() == torch.device("cuda", 0)
