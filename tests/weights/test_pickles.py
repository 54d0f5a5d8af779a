"""Files of torch.save."""

import json
import os
import zipfile

import pytest
import torch
from torch import nn

import respool
from tests.support.checkpoints import READS_OLD_PICKLES, ZIPPED, assert_load_fails, assert_same_model, holder, save
from tests.support.twins import assert_same

pytestmark = pytest.mark.filterwarnings("error:respool")


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("zipped", ZIPPED)
@pytest.mark.parametrize("name", ["a.pt", "a.pth", "a.ckpt", "pytorch_model.bin"])
def test_a_folder_with_one_file(name, zipped, device, tmp_path):
    source, model = layers(), respool.to_meta(layers())
    torch.save(source.state_dict(keep_vars=True), tmp_path / name, _use_new_zipfile_serialization=zipped)
    assert respool.check_meta(model, tmp_path) == []
    assert_same_model(respool.load_weights(model, tmp_path, device), source.to(device))


def test_a_folder_is_read_as_from_pretrained_reads_it(tmp_path):
    pickled, plain = layers(), layers()
    torch.save(pickled.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save({}, tmp_path / "training_args.bin")
    save(layers(), tmp_path / "model.ema.safetensors")
    assert_same_model(respool.load_weights(layers(), tmp_path), pickled)
    save(plain, tmp_path / "model.safetensors")
    assert_same_model(respool.load_weights(layers(), tmp_path), plain)


def test_shards(tmp_path):
    source = layers()
    state = source.state_dict()
    shard_of = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for shard in set(shard_of.values()):
        torch.save({name: state[name] for name in state if shard_of[name] == shard}, tmp_path / shard)
    assert_load_fails(layers(), tmp_path, "shards without their .bin.index.json")
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_same_model(respool.load_weights(layers(), tmp_path), source)
    (tmp_path / shard_of["0.weight"]).unlink()
    assert_load_fails(layers(), index, "its shard is missing")


@pytest.mark.parametrize("key", ["state_dict", "model", "params_ema"])
def test_a_trainers_checkpoint(key, file):
    source = layers()
    optimizer = torch.optim.Adam(source.parameters())
    for parameter in source.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    rest = {"optimizer": optimizer.state_dict(), "epoch": 3, "callbacks": {"best": {"score": torch.ones(())}}}
    torch.save({key: source.state_dict(), **rest}, file)
    assert_same_model(respool.load_weights(layers(), file), source)


def test_two_state_dicts_are_a_choice(file):
    ema = layers()
    torch.save({"model": layers().state_dict(), "ema": nn.DataParallel(ema).cpu().state_dict()}, file)
    assert_load_fails(layers(), file, 'several prefixes: "ema.module.", "model."')
    model = respool.load_weights(layers(), file, rename=lambda name: name if name.startswith("ema.") else None)
    assert_same_model(model, ema)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("zipped", ZIPPED)
def test_views_of_any_layout_get_memory_of_their_own(zipped, mmap, file):
    base, waves = torch.randn(6, 8), torch.randn(3, dtype=torch.complex64)
    stored = dict(a=base, b=base, rows=base[2:4], turned=base.T, gaps=base[:, ::2], wide=base[0].expand(2, 8))
    stored |= dict(none=base[:0], one=base[1, 1], conjugate=waves.conj(), narrow=base.bfloat16())
    torch.save(stored, file, _use_new_zipfile_serialization=zipped)
    model = holder(**{name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in stored.items()})
    respool.load_weights(model, file, mmap=mmap).a.add_(1)
    expected = {name: t.resolve_conj().clone(memory_format=torch.contiguous_format) for name, t in stored.items()}
    assert_same(dict(model.state_dict()), expected | {"a": base + 1})


def test_ties_stay_and_hooks_run(file):
    source, model, seen = layers(), layers(), []
    for each in (source, model):
        each[2].weight = each[0].weight
    model[1].register_load_state_dict_pre_hook(lambda _, state, *rest: seen.extend(state))
    torch.save(source.state_dict(), file)
    assert_same_model(respool.load_weights(model, file), source)
    assert model[2].weight is model[0].weight
    assert "1.running_mean" in seen


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("order", [list, reversed])
def test_an_archive_that_was_packed_again(compression, order, file, tmp_path):
    source = layers()
    torch.save(source.state_dict(), file)
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(tmp_path / "b.pt", "w", compression) as new:
        for name in order(old.namelist()):
            new.writestr(name, old.read(name))
    assert_same_model(respool.load_weights(layers(), tmp_path / "b.pt"), source)


@pytest.mark.parametrize("zipped", ZIPPED)
def test_code_in_a_pickle_does_not_run(zipped, file, tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({**layers().state_dict(), "extra": MakesAFolder()}, file, _use_new_zipfile_serialization=zipped)
    assert_load_fails(layers(), file, "it needs posix.mkdir to be unpickled, and no code of a checkpoint is run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (layers(), "it needs torch.nn.modules.container.Sequential to be unpickled"),
        ([torch.ones(2)], "it holds no tensors by name, only a list"),
        ({"0.weight": torch.eye(4).to_sparse()}, "tensor 0.weight: it is not a plain strided tensor"),
        ({"0.weight": torch.empty(4, 4, device="meta")}, "tensor 0.weight: it is not a plain strided tensor"),
        ({"0.weight": torch.ones(4, 4, dtype=torch.complex128)}, "tensor 0.weight: its dtype ComplexDouble"),
        ({"0.weight": torch.ones(4, 4), "0": {"weight": torch.ones(4, 4)}}, "tensor 0.weight: the file has two"),
        ({"0.weight": torch.ones(2, 8)}, r"tensor 0.weight: its shape is \[2, 8\]"),
        ({"0.weight": torch.ones(4, 4)}, "it lacks the model's 0.bias"),
    ],
)
def test_other_contents(saved, message, file):
    torch.save(saved, file)
    assert_load_fails(layers(), file, message)


@pytest.mark.parametrize("zipped", (True, False))
def test_a_truncated_file(zipped, file):
    torch.save(layers().state_dict(), file, _use_new_zipfile_serialization=zipped)
    for size in range(file.stat().st_size - 1, 0, -97):
        os.truncate(file, size)
        assert_load_fails(layers(), file, "truncated")


@pytest.mark.skipif(READS_OLD_PICKLES, reason="this torch reads them")
def test_an_old_pickle_that_torch_refuses(file):
    torch.save(layers().state_dict(), file, _use_new_zipfile_serialization=False)
    assert_load_fails(layers(), file, "has the format of torch 1.5 and older")


def as_older_torch_wrote_it(file):
    """Without a version of the format, and with storage 10 before storage 2."""
    with zipfile.ZipFile(file) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    writer = torch._C.PyTorchFileWriter(str(file))
    for name in sorted(name for name in records if name.startswith("data")):
        writer.write_record(name, records[name], len(records[name]))
    writer.write_end_of_file()


@pytest.mark.parametrize("is_old", [False, True])
def test_the_engine_reads_the_values_from_the_file(is_old, file):
    source = nn.Sequential(*layers(), *layers())
    torch.save(source.state_dict(), file)
    if is_old:
        as_older_torch_wrote_it(file)
    model = respool.load_weights(nn.Sequential(*layers(), *layers()), file)
    assert_same_model(model, source)
    assert_load_fails(model, file, "truncated after it was opened", progress=lambda *_: os.truncate(file, 10))
