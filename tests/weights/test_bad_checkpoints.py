"""Each fault gets an error that names the file and the tensor, and leaves the model as it was."""

import json
import os
import struct

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

import respool
from tests.support.checkpoints import assert_load_fails, assert_same_model, edit_header, save, save_sharded


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


@pytest.fixture
def file(tmp_path):
    """Its tensors lie in the order 0.bias, 0.weight, 1.bias, 1.weight."""
    return save(layers(), tmp_path / "model.safetensors")


def assert_refused(path, message, model=None, **options):
    assert_load_fails(layers() if model is None else model, path, message, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(data_offsets=[72, 88]), "1.bias: its offsets overlap those of 0.weight"),
        (dict(data_offsets=[84, 100]), "1.bias: the 4 bytes before it belong to no tensor"),
        (dict(data_offsets=[96, 80]), r"1.bias: its offsets \[96, 80\] are not a start and an end"),
        (dict(data_offsets=[80]), "1.bias: its offsets"),
        (dict(data_offsets=[80, 2**64 - 1]), '1.bias: "data_offsets" must hold whole numbers'),
        (dict(shape=[5]), r"1.bias: F32 \[5\] takes 20 bytes, but its offsets span 16"),
        (dict(shape=[-4]), '1.bias: "shape" must hold whole numbers'),
        (dict(shape=[4.5]), '1.bias: "shape" must hold whole numbers'),
        (dict(shape=[2**40, 2**40]), "1.bias: F32 .* is too large"),
        (dict(shape=None), '1.bias: it has no list "shape"'),
        (dict(dtype="F33"), '1.bias: its dtype "F33" is unknown'),
        (dict(dtype="F4", shape=[31]), "1.bias: .* does not fill whole bytes"),
    ],
)
def test_a_header_that_the_official_reader_refuses_too(file, change, message):
    edit_header(file, lambda header: header["1.bias"].update(change))
    assert_refused(file, "tensor " + message)
    with pytest.raises(SafetensorError):
        load_file(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "tensor 1.weight: the file is truncated"),
        (lambda data: data[:-100], "tensor 0.weight: the file is truncated"),
        (lambda data: data[:20], "the file is truncated: it has 20 bytes, and its header alone has"),
        (lambda data: b"", "the file is truncated: it has 0 bytes"),
        (lambda data: data + b"\n", "tensor 1.weight: the last 1 bytes of the file belong to no tensor"),
        (lambda data: struct.pack("<Q", 100_000_001) + data[8:], "100000001 bytes, over the limit of 100000000"),
        (lambda data: data.replace(b"{", b"(", 1), "its header is not JSON"),
        (lambda data: data.replace(b"0.bias", b"0.bi\xffs"), "its header is not JSON in UTF-8"),
        (lambda data: data.replace(b"0.bias", b"1.bias"), "tensor 1.bias: the header lists it twice"),
        (lambda data: struct.pack("<Q", 2) + b"[]", "its header is not a JSON object"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Run `git lfs pull`"),
        (lambda data: b"<!DOCTYPE html><html>Sign in</html>", "it is a web page"),
    ],
)
def test_a_damaged_file(file, change, message):
    file.write_bytes(change(file.read_bytes()))
    assert_refused(file, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"1.weight": torch.ones(2, 8)},
            r"tensor 1.weight: its shape is \[2, 8\], but the model's 1.weight has \[4, 4\]",
        ),
        ({"1.bias": torch.ones(1)}, r"tensor 1.bias: its shape is \[1\]"),
        (
            {"1.weight": torch.ones(4, 4, dtype=torch.int8)},
            "tensor 1.weight: it is I8, which is not converted to the F32",
        ),
        (
            {"1.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "1.scales": torch.ones(())},
            "tensor 1.weight: it is quantised, and the model has no place for its 1.scales",
        ),
        ({"1.bias": None, "2.bias": torch.ones(4)}, "lacks the model's 1.bias. The model has no place for its 2.bias"),
    ],
)
@pytest.mark.parametrize("meta", [False, True])
def test_a_checkpoint_of_another_model(file, change, message, meta):
    save({name: tensor for name, tensor in (layers().state_dict() | change).items() if tensor is not None}, file)
    assert_refused(file, message, respool.to_meta(layers()) if meta else layers())


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda file: os.truncate(file, 10), "truncated"), (lambda file: os.utime(file, ns=(0, 0)), "changed")],
)
def test_a_file_that_changes_while_it_is_read(file, change, message):
    assert_refused(
        file, rf"tensor \d\.\w+: the file was {message} after it was opened", progress=lambda *_: change(file)
    )


def test_a_file_that_is_replaced_while_it_is_read(tmp_path):
    source = layers()
    file, newer = save(source, tmp_path / "a.safetensors"), save(layers(), tmp_path / "b.safetensors")
    model = respool.load_weights(layers(), file, progress=lambda done, _: done or newer.replace(file))
    assert_same_model(model, source)


def test_a_missing_or_truncated_shard(tmp_path):
    index, shard = save_sharded(layers(), tmp_path), tmp_path / "model-00003-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4])
    assert_refused(tmp_path, "tensor 1.weight: the file is truncated", named=shard)
    shard.unlink()
    assert_refused(index, f"tensor 1.weight: its shard is missing: {shard}")
    index.unlink()
    assert_refused(tmp_path, "shards without their .safetensors.index.json")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("model-00001-of-00003.safetensors", "it is not in model-00001-of-00003.safetensors"),
        ("../model.safetensors", "its shard must be a file in the index's folder"),
        (3, "its shard must be a file in the index's folder, not 3"),
    ],
)
def test_a_wrong_index(tmp_path, shard, message):
    index = save_sharded(layers(), tmp_path)
    contents = json.loads(index.read_text())
    contents["weight_map"]["1.weight"] = shard
    index.write_text(json.dumps(contents))
    assert_refused(index, "tensor 1.weight: " + message)


def test_an_index_as_an_editor_saves_it(tmp_path):
    source = layers()
    index = save_sharded(source, tmp_path)
    index.write_text(json.dumps(json.loads(index.read_text()), indent="\t"), encoding="utf-8-sig", newline="\r\n")
    assert_same_model(respool.load_weights(layers(), index.rename(tmp_path / "INDEX.JSON")), source)


def test_folders(tmp_path):
    assert_refused(tmp_path, "it holds no .safetensors file")
    source = layers()
    save(source, tmp_path / "model.fp16.safetensors")
    (tmp_path / "._model.fp16.safetensors").write_bytes(b"\0\5\26\7")
    assert_same_model(respool.load_weights(layers(), tmp_path), source)
    save(layers(), tmp_path / "model.ema.safetensors")
    assert_refused(tmp_path, "several checkpoints. Pass one of them: model.ema.safetensors, model.fp16.safetensors")
    (tmp_path / "unet").mkdir()
    for name in ("model_index.json", "unet/config.json"):
        (tmp_path / name).write_text("{}")
    assert_refused(tmp_path, "it holds a pipeline. Pass the folder of one of its models: unet")
    assert_refused(tmp_path / "unet/config.json", 'it has no object "weight_map"')


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("../a.safetensors", "must be a safetensors file"),
        ("a.bin", "must be a safetensors file"),
        (3, "cannot be read"),
    ],
)
def test_a_config_that_names_no_checkpoint(tmp_path, file, value, message):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"transformers_weights": value}))
    assert_refused(tmp_path, f'its "transformers_weights" {message}', named=config)
    config.write_text(json.dumps({"transformers_weights": "gone.safetensors"}))
    assert_refused(tmp_path, "No such file", named=tmp_path / "gone.safetensors")
    config.write_text(json.dumps({"transformers_weights": None, "inner": {"transformers_weights": value}}))
    assert_same_model(respool.load_weights(layers(), tmp_path), respool.load_weights(layers(), file))


def test_a_config_saved_on_windows_is_followed_or_refused(tmp_path, file):
    tuned, config = layers(), tmp_path / "config.json"
    text = json.dumps({"transformers_weights": save(tuned, tmp_path / "tuned.safetensors").name}, indent=2)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same_model(respool.load_weights(layers(), tmp_path), tuned)
    config.write_text(text, encoding="utf-16")
    assert_refused(tmp_path, 'its "transformers_weights" cannot be read .*UTF-8', named=config)


def test_a_folder_from_which_from_pretrained_would_load_something_else(tmp_path, file):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "also holds an adapter.* pass model.safetensors")
    file.rename(tmp_path / "model.ema.safetensors")
    torch.save(layers().state_dict(), tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "also holds an adapter.* pass pytorch_model.bin")


def test_a_shard_that_is_there_is_not_called_missing(tmp_path):
    index, shard = save_sharded(layers(), tmp_path), tmp_path / "model-00003-of-00003.safetensors"
    shard.unlink()
    shard.mkdir()
    assert_refused(index, "its shard cannot be read: .* not a regular file")


def test_a_path_that_is_not_utf8_or_not_a_file(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    odd.write_bytes(b"")
    assert_refused(odd, "truncated")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")


def test_models_that_cannot_be_filled(file):
    with pytest.raises(respool.CheckpointError, match="tensor 0.weight: the model's is lazy"):
        respool.load_weights(nn.Sequential(nn.LazyLinear(4)), file)
    model = layers()
    model[1].weight = nn.Parameter(torch.ones(4).expand(4, 4))
    assert_refused(file, "tensor 1.weight: the model's tensor is an expanded one", model)
    model[1].weight = nn.Parameter(torch.eye(4).to_sparse())
    with pytest.raises(respool.CheckpointError, match="tensor 1.weight: the model's is not a plain strided tensor"):
        respool.load_weights(model, file)


def test_wrong_arguments(file):
    with pytest.raises(FileNotFoundError, match="snapshot_download.*'org/name'"):
        respool.load_weights(layers(), "org/name")
    with pytest.raises(TypeError, match="takes a torch.nn.Module"):
        respool.load_weights(file, layers())
    with pytest.raises(TypeError, match="path must name a file or a folder"):
        respool.load_weights(layers(), layers().state_dict())
    with pytest.raises(TypeError, match="progress must be"):
        respool.load_weights(layers(), file, progress="yes")
    with pytest.raises(ValueError, match="not 'meta'"):
        respool.load_weights(layers(), file, "meta")
