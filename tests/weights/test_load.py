"""load_weights gives what the official reader and load_state_dict give, and keeps layouts and ties."""

import copy
import os
import re
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import respool
from respool._weights import load as weights_load
from tests.support.checkpoints import assert_same_model, fingerprint, save, save_sharded
from tests.support.twins import Twins, assert_same, raw_bytes

pytestmark = pytest.mark.filterwarnings("error:respool")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
OTHERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64]
OTHERS += [torch.complex64, torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float4_e2m1fn_x2]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def tiny_ring(monkeypatch):
    """Pieces of 192 bytes, which end inside rows."""
    monkeypatch.setattr(weights_load, "_RING_BYTES", 192 * weights_load._THREADS)


def holding(**tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        model.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return model


def convnet():
    return nn.Sequential(nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7), nn.ReLU(), nn.Flatten(), nn.Linear(63, 5)).eval()


def empty(build):
    with respool.meta_init():
        return build()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        whole = torch.randn(6, 4)
        self.whole, self.top, self.bottom = nn.Parameter(whole), nn.Parameter(whole[:2]), nn.Parameter(whole[2:])
        self.register_buffer("transposed", self.whole.detach().t(), persistent=False)
        self.row = self.whole.detach()[5]


class Keeping(nn.Module):
    """It uses its parameters through what its constructor kept of them."""

    def __init__(self):
        super().__init__()
        self.inner, self.weights = nn.Module(), []
        for name in ("first", "second"):
            weight = nn.Parameter(torch.randn(4, 4))
            self.inner.register_parameter(name, weight)
            self.weights.append(weight)
        self.row = weight.detach()[0]
        self.views = OrderedDict(both=(weight.detach().t(), [self.inner.first.detach()[1]]))

    def forward(self, x):
        transposed, (row,) = self.views["both"]
        return x @ self.weights[0] @ self.weights[1] @ transposed + row + self.row


@pytest.mark.parametrize("start", ["to_meta", "real", "meta_init"])
def test_aliases_in_lists_tuples_and_dicts_are_loaded_too(device, file, start):
    source = Keeping()
    save_file(source.state_dict(), file)
    model = empty(Keeping) if start == "meta_init" else Keeping()
    respool.load_weights(respool.to_meta(model) if start == "to_meta" else model, file, device)
    x = torch.eye(4)
    torch.testing.assert_close(model(x.to(device)).cpu(), source(x))
    assert model.weights[0].data_ptr() == model.inner.first.data_ptr()
    assert start == "meta_init" or model.weights[0] is model.inner.first
    assert model.views["both"][0].data_ptr() == model.inner.second.data_ptr()


def test_a_meta_tensor_in_a_list_is_not_left_behind(file):
    model = empty(lambda: nn.Linear(4, 4))
    model.tables = [torch.eye(4, device=model.weight.device)]
    save_file(nn.Linear(4, 4).state_dict(), file)
    assert "attribute tables.0 is on the meta device" in respool.check_meta(model, file)[0]
    with pytest.raises(respool.CheckpointError, match=r"tables\.0 would stay on the meta device"):
        respool.load_weights(model, file)


def test_every_dtype_has_the_bits_that_the_official_reader_gives(file):
    stored = {
        str(dtype)[6:] + "_": torch.randint(256, (3, 40), dtype=torch.uint8).view(dtype) for dtype in FLOATS + OTHERS
    }
    stored |= dict(flags=torch.rand(9) < 0.5, scalar=torch.tensor(-0.0), nothing=torch.empty(0, 3))
    stored['naïve "name"'] = torch.ones(1)
    save_file(stored, file, metadata={"format": "pt"})
    model = respool.load_weights(holding(**{name: t.to("meta") for name, t in stored.items()}), file)
    for name, expected in load_file(file).items():
        actual = model.get_parameter(name).detach()
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(actual.reshape(-1).view(torch.uint8), expected.reshape(-1).view(torch.uint8)), name


@pytest.mark.parametrize("start", ["meta_init", "all meta", "real"])
@pytest.mark.parametrize("form", ["file", "folder", "index", "sharded folder"])
def test_every_form_of_checkpoint(tmp_path, file, start, form):
    source = convnet().train()
    source(torch.randn(2, 3, 5, 5))
    path = save(source, file) if form in ("file", "folder") else save_sharded(source, tmp_path)
    model = empty(convnet) if start == "meta_init" else convnet().to("cpu" if start == "real" else "meta")
    parameter = model[0].weight
    parameter.note = "kept"
    assert respool.load_weights(model, str(tmp_path) if "folder" in form else path) is model
    assert_same_model(model, source)
    assert model[0].weight is parameter and parameter.requires_grad and parameter.note == "kept"
    assert respool.check_meta(model) == []


def test_types_are_converted_as_torch_converts_them(file, device, tiny_ring):
    values = torch.cat([torch.randn(300), torch.tensor([0.0, -0.0, 1e-6, 1e-40, 200.0])])
    pairs = [(a, b) for a in FLOATS[:5] for b in FLOATS[:4]]
    save({f"t{i}": values.to(stored) for i, (stored, _) in enumerate(pairs)}, file)
    model = holding(**{f"t{i}": values.to("meta", wanted) for i, (_, wanted) in enumerate(pairs)})
    respool.load_weights(model, file, device)
    for name, stored in load_file(file).items():
        loaded = model.get_parameter(name).detach()
        assert_same(loaded, stored.to(loaded.dtype).to(device), name)


def test_a_counter_that_was_saved_as_a_float_or_not_at_all(file):
    state = {name: tensor.half() for name, tensor in nn.BatchNorm1d(3).state_dict().items()}
    model = respool.load_weights(nn.BatchNorm1d(3), save(state | dict(num_batches_tracked=torch.tensor(7.0)), file))
    assert_same(model.num_batches_tracked, torch.tensor(7))
    del state["num_batches_tracked"]
    assert_same(respool.load_weights(model, save(state, file)).num_batches_tracked, torch.tensor(7))


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16])
def test_layouts_are_kept(file, device, tiny_ring, stored_dtype):
    def build():
        return holding(
            channels_last=torch.zeros(5, 7, 3, 3).contiguous(memory_format=torch.channels_last),
            transposed=torch.zeros(67, 13).t(),
            permuted=torch.zeros(3, 5, 2, 101).permute(2, 0, 3, 1),
            sliced=torch.zeros(9, 40)[1:, 3::2],
            column=torch.zeros(131, 3)[:, 1],
            odd=torch.zeros(1009),
        )

    save({name: torch.randn(t.shape).to(stored_dtype) for name, t in build().state_dict().items()}, file)
    expected = build()
    expected.load_state_dict(load_file(file))
    model = respool.load_weights(empty(build), file, device)
    for name, want in expected.named_parameters():
        got = model.get_parameter(name)
        assert (got.device.type, got.stride(), got.storage_offset()) == (device, want.stride(), want.storage_offset())
        assert torch.equal(raw_bytes(got), raw_bytes(want)), name


def test_tensors_larger_than_the_ring(file, device, monkeypatch):
    monkeypatch.setattr(weights_load, "_RING_BYTES", 4 << 20)
    stored = dict(same=torch.randn(1201, 1201), converted=torch.randn(1201, 1201), transposed=torch.randn(1201, 1201))
    meta = torch.empty(1201, 1201, device="meta")
    model = holding(same=meta, converted=meta.bfloat16(), transposed=meta.clone().t())
    respool.load_weights(model, save(stored, file), device)
    for name, loaded in model.named_parameters():
        assert torch.equal(loaded.cpu(), stored[name].to(loaded.dtype)), name


def test_the_model_and_the_file_are_independent_afterwards(file):
    source = convnet()
    model = respool.load_weights(empty(convnet), save(source, file))
    before = file.read_bytes()
    model[0].weight.data += 1
    source[0].weight.data += 1
    assert file.read_bytes() == before
    file.write_bytes(bytes(len(before) // 2))
    assert_same_model(model, source)
    assert str(file) not in {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}


@pytest.mark.parametrize("names", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
def test_a_tie_is_read_once_under_either_name(file, names):
    source, totals = Tied(), []
    save(dict.fromkeys(names, source.embed.weight), file)
    model = respool.load_weights(empty(Tied), file, progress=lambda done, total: totals.append(total))
    assert model.head.weight is model.embed.weight
    assert set(totals) == {source.embed.weight.nbytes}
    assert_same_model(model, source)


def test_what_save_model_wrote(file, device):
    source = Tied()
    save_model(source, file)
    model = respool.load_weights(Tied(), file, device)
    assert model.head.weight is model.embed.weight
    assert_same_model(model, source.to(device))


def test_a_tie_that_the_checkpoint_does_not_have_is_undone(file):
    stored = {"embed.weight": torch.randn(11, 6), "head.weight": torch.randn(11, 6)}
    with pytest.warns(UserWarning, match="head.weight is tied in the model.*It is untied"):
        model = respool.load_weights(empty(Tied), save(stored, file))
    assert_same(dict(model.state_dict()), stored)
    assert isinstance(model.head.weight, nn.Parameter) and model.head.weight.requires_grad


def test_one_module_cannot_take_two_values(file):
    layer = nn.Linear(2, 2, bias=False)
    save({"0.weight": torch.zeros(2, 2), "1.weight": torch.ones(2, 2)}, file)
    with pytest.raises(respool.CheckpointError, match="tensor 1.weight: it differs from 0.weight"):
        respool.load_weights(nn.Sequential(layer, layer), file)


@pytest.mark.parametrize("names", [["whole"], ["top", "bottom"], ["whole", "top", "bottom"]])
@pytest.mark.parametrize("build", [Fused, lambda: empty(Fused), lambda: respool.to_meta(Fused())])
def test_views_of_one_storage(file, names, build):
    source = Fused()
    model = respool.load_weights(build(), save({name: getattr(source, name) for name in names}, file))
    assert_same_model(model, source)
    views = (model.whole, model.top, model.bottom, model.transposed, model.row)
    assert len({view.untyped_storage().data_ptr() for view in views}) == 1


def test_views_that_are_stored_in_part_or_disagree(file):
    with pytest.raises(respool.CheckpointError, match="lacks the model's whole, bottom"):
        respool.load_weights(empty(Fused), save({"top": torch.ones(2, 4)}, file))
    model = Fused()
    bottom = model.bottom.clone()
    respool.load_weights(model, file, strict=False)
    assert torch.equal(model.whole, torch.cat([torch.ones(2, 4), bottom]))
    with pytest.raises(respool.CheckpointError, match="tensor (top|whole): it shares memory"):
        respool.load_weights(model, save({"top": torch.ones(2, 4), "whole": torch.zeros(6, 4)}, file))


def test_strict_false_loads_in_several_steps(tmp_path):
    source, model = convnet(), empty(convnet)
    save_sharded(source, tmp_path, shards=2)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    left = respool.check_meta(model, first)
    respool.load_weights(model, first, strict=False)
    assert [line.split()[1] for line in respool.check_meta(model)] == [line.split()[1] for line in left] != []
    assert_same_model(respool.load_weights(model, second, strict=False), source)


def test_unused_tensors_are_named(file):
    save(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), file)
    with pytest.warns(UserWarning, match="no place for 1.bias, 1.weight") as caught:
        respool.load_weights(nn.Sequential(nn.Linear(2, 2)), file)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_the_prefix_of_a_wrapper(file, prefix):
    source = convnet()
    save(source.state_dict(prefix=prefix), file)
    assert_same_model(respool.load_weights(empty(convnet), file), source)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_old_and_new(file, weight_norm):
    source, x = nn.utils.weight_norm(nn.Linear(3, 4)), torch.randn(2, 3)
    model = respool.load_weights(empty(lambda: weight_norm(nn.Linear(3, 4))), save(source, file))
    assert_same(model(x), source(x))


def test_a_state_dict_hook_that_renames(file):
    def rename(module, state, prefix, metadata):
        state["kernel"] = state.pop("weight")

    source, model = nn.Linear(3, 4), empty(lambda: nn.Linear(3, 4))
    for layer in (source, model):
        layer.register_state_dict_post_hook(rename)
    assert_same_model(respool.load_weights(model, save(source, file)), source)


def test_a_recurrent_layer(file, device):
    source, x = nn.LSTM(3, 4, 2), torch.randn(5, 1, 3, device=device)
    model = respool.load_weights(empty(lambda: nn.LSTM(3, 4, 2)), save(source, file), device)
    assert_same_model(model, source.to(device))
    assert device != "cpu" or torch.equal(model(x)[0], source(x)[0])


@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode_does_not_change_what_the_tensors_are(file, built_inside):
    save(convnet(), file)
    with torch.inference_mode(built_inside):
        model = empty(convnet)
    with torch.inference_mode(not built_inside):
        respool.load_weights(model, file)
    assert {tensor.is_inference() for tensor in model.state_dict().values()} == {built_inside}


def test_a_loaded_model_trains(file):
    source, x = convnet(), torch.randn(2, 3, 5, 5)
    model = respool.load_weights(empty(convnet), save(source, file))
    with torch.enable_grad():
        for each in (source, model):
            each(x).sum().backward()
    assert_same(model[0].weight.grad, source[0].weight.grad)


def test_loading_under_meta_init_and_a_default_device(file):
    source = convnet()
    save(source, file)
    with respool.meta_init(), torch.device("meta"):
        model = respool.load_weights(convnet(), file)
    assert_same_model(model, source)


def test_autocast_forgets_the_old_weights(file):
    source, model, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu"):
        model(x)
        assert_same(respool.load_weights(model, save(source, file))(x), source(x))


def test_an_accelerated_model_takes_new_weights(file, device):
    source, other = convnet(), convnet()
    twins = Twins(respool.load_weights(empty(convnet), save(source, file), device))
    twins.plain = source.to(device)
    twins.settle(lambda: (torch.randn(2, 3, 5, 5, device=device),))
    respool.load_weights(twins.fast, save(other, file))
    twins.plain = copy.deepcopy(other).to(device)
    twins.settle(lambda: (torch.randn(2, 3, 5, 5, device=device),))


def test_progress(file, capsys):
    model, calls = convnet(), []
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    respool.load_weights(model, save(model, file), progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and (calls[0], calls[-1]) == ((0, size), (size, size))
    respool.load_weights(model, file)
    assert capsys.readouterr() == ("", "")
    respool.load_weights(model, file, progress=True)
    assert re.search(r"\rLoading Sequential \[#+\] 100% .* GB/s\n$", capsys.readouterr().err)


@pytest.mark.parametrize("start", [convnet, lambda: empty(convnet)])
def test_an_interrupt_leaves_the_model_as_it_was(file, tiny_ring, start):
    source, model = convnet(), start()
    save(source, file)
    before = fingerprint(model)
    for tenths in range(11):

        def interrupt(done, total, tenths=tenths):
            if 10 * done >= tenths * total:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            respool.load_weights(model, file, progress=interrupt)
        assert fingerprint(model) == before
    assert_same_model(respool.load_weights(model, file), source)


@pytest.mark.gpu
def test_a_bare_cuda_is_the_current_device_and_the_callers_stream_is_used(file):
    last, source = torch.cuda.device_count() - 1, convnet()
    started = [torch._C._cuda_hasPrimaryContext(index) for index in range(last)]
    with torch.cuda.device(last), torch.cuda.stream(torch.cuda.Stream()):
        model = respool.load_weights(empty(convnet), save(source, file), "cuda")
    assert_same_model(model, source.to(f"cuda:{last}"))
    respool.clear_memory()
    assert [torch._C._cuda_hasPrimaryContext(index) for index in range(last)] == started


def test_a_mapped_load_reads_nothing_and_never_writes_the_file(tmp_path):
    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    path = save(plain, tmp_path / "model.safetensors")
    contents = path.read_bytes()
    plain[2].half()
    models, totals = [respool.to_meta(copy.deepcopy(plain)) for _ in range(2)], []
    for model in models:
        respool.load_weights(model, path, mmap=True, progress=lambda done, total: totals.append(total))
    assert set(totals) == {4 * (8 * 3 + 3)}  # only what has to be converted
    models[0][0].weight.zero_()
    assert path.read_bytes() == contents
    path.unlink()
    assert_same_model(models[1], plain)
