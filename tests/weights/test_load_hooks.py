"""A model's own code for loading has the effect that it has under load_state_dict."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import respool
from tests.support.budgets import WIDTH, Stack, assert_streams, rows, share_of, stack
from tests.support.checkpoints import assert_same_model, fingerprint, save
from tests.support.twins import WARM_UP, assert_same

pytestmark = pytest.mark.filterwarnings("error:respool")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(params=["real", "meta"])
def start(request):
    def built(build):
        if request.param == "real":
            return build()
        with respool.meta_init():
            return build()

    return built


def transpose_kernel(module, state, prefix, *_):
    if prefix + "kernel" in state:
        state[prefix + "weight"] = state.pop(prefix + "kernel").t()


class Doubling(nn.Linear):
    """It changes values before they are loaded, and derives one afterwards."""

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "bias"] = state[prefix + "bias"] * 2
        super()._load_from_state_dict(state, prefix, *rest)
        self.largest = self.weight.max().item()


def mixed():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2), Doubling(2, 2), nn.BatchNorm1d(2))
    model[1].register_load_state_dict_pre_hook(transpose_kernel)
    return model


def old_state():
    state = mixed().state_dict()
    state["1.kernel"] = state.pop("1.weight").t()
    return state


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_hooks_and_overrides_rename_and_convert(file, device, start, prefix):
    state, expected, totals = old_state(), mixed(), set()
    expected.load_state_dict(state)
    save({prefix + name: tensor for name, tensor in state.items()}, file)
    model = respool.load_weights(start(mixed), file, device, progress=lambda _, total: totals.add(total))
    assert_same_model(model, expected.to(device))
    assert model[2].largest == expected[2].largest
    assert totals == {sum(tensor.nbytes for tensor in state.values())}
    assert [len(layer._load_state_dict_pre_hooks) for layer in model] == [0, 1, 0, 0]


def test_post_hooks_run_once_in_order_and_fill_what_was_left_on_meta(file, start):
    calls = []

    def refresh(module, keys):
        calls.append(type(module))
        module.total = sum(parameter.sum() for parameter in module.parameters())

    def build():
        model = nn.Sequential(nn.Linear(3, 3))
        for module in model.modules():
            module.register_buffer("total", model[0].weight.sum(), persistent=False)
            module.register_load_state_dict_post_hook(refresh)
        return model

    expected = build()
    expected.load_state_dict(load_file(save(build(), file)))
    calls.clear()
    assert_same_model(respool.load_weights(start(build), file), expected)
    assert calls == [nn.Linear, nn.Sequential]


def test_an_override_of_load_state_dict(file, start):
    class Averaged(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict({name[4:]: t for name, t in state.items() if name.startswith("ema.")})

    source = nn.Linear(3, 3)
    save(source.state_dict(prefix="ema.") | nn.Linear(3, 3).state_dict(), file)
    assert_same_model(respool.load_weights(start(lambda: Averaged(3, 3)), file), source)


def test_a_hook_that_gives_a_buffer_the_stored_size(file, device):
    def build():
        return torch.ao.quantization.PerChannelMinMaxObserver()

    source = build()
    source(torch.randn(5, 3))
    assert_same_model(respool.load_weights(build(), save(source, file), device), source.to(device))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm(file, start, norm):
    def build():
        return nn.Sequential(norm(nn.Linear(3, 4))).eval()

    source, x = build(), torch.randn(2, 3)
    assert_same(respool.load_weights(start(build), save(source, file))(x), source(x))


def test_torchs_norms_take_the_direct_way(file):
    def build():
        return nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True), nn.Linear(4, 4))

    source, totals = build(), set()
    model = respool.to_meta(build())
    respool.load_weights(model, save(source, file), mmap=True, progress=lambda _, total: totals.add(total))
    assert totals == {0}
    assert_same_model(model, source)


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_a_tie_across_a_hook_is_stored_under_either_name(file, start, name):
    def build():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        model[1].register_load_state_dict_pre_hook(transpose_kernel)
        return model

    source = build()
    model = respool.load_weights(start(build), save({name: source[0].weight}, file))
    assert model[0].weight is model[1].weight
    assert_same_model(model, source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"1.kernel": None}, "lacks the model's 1.weight"),
        ({"1.kernel": torch.ones(2, 2)}, "size mismatch for 1.weight"),
        ({"1.kernel": torch.ones(5, 2).to(torch.float8_e4m3fn), "1.scale": torch.ones(1)}, "tensor 1.scale: it is the"),
    ],
)
def test_a_checkpoint_that_does_not_fit_leaves_the_model_as_it_was(file, start, change, message):
    save({name: tensor for name, tensor in (old_state() | change).items() if tensor is not None}, file)
    model = start(mixed)
    before = fingerprint(model)
    with pytest.raises(respool.CheckpointError, match=message):
        respool.load_weights(model, file)
    assert fingerprint(model) == before and not hasattr(model[2], "largest")


def test_an_interrupt_in_a_hook_leaves_the_model_as_it_was(file, device, start):
    def interrupt(module, keys):
        module[0].bias = nn.Parameter(torch.ones(5))
        module[3].running_var.add_(1)
        raise KeyboardInterrupt

    model = start(mixed)
    model.register_load_state_dict_post_hook(interrupt)
    before = fingerprint(model)
    with pytest.raises(KeyboardInterrupt):
        respool.load_weights(model, save(old_state(), file), device)
    assert fingerprint(model) == before


def test_what_is_missing_stays_on_meta_and_what_is_left_over_is_named(file):
    state = old_state()
    state["1.other"] = state.pop("1.kernel")
    model = respool.to_meta(mixed())
    assert [line.split()[1] for line in respool.check_meta(model, save(state, file))] == ["1.weight"]
    with pytest.warns(UserWarning, match="no place for 1.other$") as caught:
        respool.load_weights(model, file, strict=False)
    assert [warning.filename for warning in caught] == [__file__]
    assert [line.split()[1] for line in respool.check_meta(model)] == ["1.weight"]


def test_an_override_that_writes_to_a_meta_tensor_by_itself_is_refused(file):
    class Direct(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.data.copy_(state[prefix + "weight"])

    source = Direct(3, 3, bias=False)
    assert_same_model(respool.load_weights(Direct(3, 3, bias=False), save(source, file)), source)
    with pytest.raises(respool.CheckpointError, match="weight is still on the meta device after its load hooks"):
        respool.load_weights(Direct(3, 3, bias=False, device="meta"), file)


@pytest.mark.parametrize("host_budget", [None, 0])
@pytest.mark.usefixtures("slow_link")
def test_hooks_under_a_budget(file, device, host_budget):
    def double(module, keys):
        module.weight.data *= 2

    def build():
        model = Stack(WIDTH[device]).eval()
        model.blocks[2].up.register_load_state_dict_pre_hook(transpose_kernel)
        model.blocks[5].up.register_load_state_dict_post_hook(double)
        return model

    state = stack(device).state_dict()
    state["blocks.2.up.kernel"] = state.pop("blocks.2.up.weight").t()
    expected = build().to(device)
    expected.load_state_dict(state)
    model = respool.to_meta(build())
    respool.load_weights(model, save(state, file), device, share_of(expected, 0.5, device), host_budget)
    for _ in range(WARM_UP + 2):
        x = rows(device)
        assert_same(model(x), expected(x))
    assert_streams(model)


def test_post_hooks_see_and_excuse_the_keys_that_torch_would_show_them(file):
    seen = []

    def excuse(module, keys):
        seen.append((list(keys.missing_keys), sorted(keys.unexpected_keys)))
        if "1.bias" in keys.missing_keys:
            module.bias = nn.Parameter(module.weight.sum(1))
            keys.missing_keys.remove("1.bias")
        keys.unexpected_keys.clear()

    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        for layer in model:
            layer.register_load_state_dict_post_hook(excuse)
        return model

    state, expected = build().state_dict(), build()
    state["1.old.bias"], state["step"] = state.pop("1.bias"), torch.ones(1)
    expected.load_state_dict(state)
    for model in (build(), respool.to_meta(build())):
        assert_same_model(respool.load_weights(model, save(state, file)), expected)
    assert seen == [([], ["step"]), (["1.bias"], ["1.old.bias"])] * 3
    del state["0.bias"]
    with pytest.raises(respool.CheckpointError, match="lacks the model's 0.bias"):
        respool.load_weights(build(), save(state, file))


@pytest.mark.parametrize("shared", ["module", "weight"])
def test_what_a_hook_did_to_a_tie_is_overwritten_by_its_later_name(file, start, shared):
    def double(module, keys):
        module.weight.data *= 2

    def build():
        first, second = nn.Linear(3, 3), nn.Linear(3, 3)
        first.register_load_state_dict_post_hook(double)
        second.weight = first.weight
        return nn.Sequential(first, first if shared == "module" else second)

    expected = build()
    expected.load_state_dict(load_file(save(build(), file)))
    assert_same_model(respool.load_weights(start(build), file), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_weight_norm_reads_its_older_names(file, name):
    source, totals = nn.utils.weight_norm(nn.Linear(3, 4), name), set()
    model = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4), name)
    respool.load_weights(model, save(source, file), mmap=True, progress=lambda _, total: totals.add(total))
    assert torch.equal(getattr(model, name), getattr(source, name))
    assert (totals == {0}) == (name == "weight")


def test_an_override_of_load_state_dict_reports_as_any_load_does(file):
    class Passing(nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict)

    save({"weight": torch.ones(3, 3), "other": torch.ones(1)}, file)
    model = Passing(3, 3)
    before = fingerprint(model)
    with pytest.raises(respool.CheckpointError, match='Missing key.*"bias"'):
        respool.load_weights(model, file)
    assert fingerprint(model) == before
    with pytest.warns(UserWarning, match="no place for other"):
        assert respool.load_weights(model, file, strict=False).weight.eq(1).all()


def test_a_hook_on_a_wrapper_runs(file):
    source, model, sums = nn.Linear(3, 3), nn.DataParallel(nn.Linear(3, 3)), []
    model.register_load_state_dict_post_hook(lambda wrapper, _: sums.append(wrapper.module.bias.cpu().sum()))
    respool.load_weights(model, save(source, file))
    assert sums == [source.bias.sum()]


def test_an_entry_that_the_state_dict_leaves_out_is_loaded_if_it_is_stored(file, start):
    def drop_weight(module, state, *_):
        del state["weight"]

    def build():
        model = nn.Linear(3, 3)
        model.register_state_dict_post_hook(drop_weight)
        return model

    source = nn.Linear(3, 3)
    assert_same_model(respool.load_weights(start(build), save(source, file)), source)
