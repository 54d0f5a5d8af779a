"""Writes safetensors files, sound ones with the official package and broken ones by hand."""

import io
import json
import pickle
import struct

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import respool
from tests.support.twins import assert_same, raw_bytes


def save(tensors, path):
    """Takes a module or a dict, whatever its tensors' strides and ties."""
    tensors = tensors if isinstance(tensors, dict) else tensors.state_dict()
    save_file({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}, path)
    return path


def save_sharded(model, folder, shards=3):
    state = model.state_dict()
    shard_of = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(state)}
    for shard in set(shard_of.values()):
        save({name: state[name] for name in state if shard_of[name] == shard}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return index


def edit_header(path, change):
    contents = path.read_bytes()
    (length,) = struct.unpack_from("<Q", contents)
    header = json.loads(contents[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + contents[8 + length :])


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def assert_same_model(actual, expected):
    """The same types, strides, devices and bits, in unsaved buffers too."""
    assert_same(*({name: t.detach() for name, t in tensors_of(model).items()} for model in (actual, expected)))


def fingerprint(model):
    """Changes if a tensor is replaced, moved or written."""
    return {
        name: (id(t), t.device, t.data_ptr(), None if t.is_meta else raw_bytes(t.detach()).numpy().tobytes())
        for name, t in tensors_of(model).items()
    }


def assert_load_fails(model, path, message, named=None, **options):
    """The error names the file, and the model is as it was."""
    before = fingerprint(model)
    with pytest.raises(respool.CheckpointError, match=message) as caught:
        respool.load_weights(model, path, **options)
    assert str(caught.value).startswith(f"respool: {named or path}: ")
    assert fingerprint(model) == before


def holder(**tensors):
    """A module with these parameters."""
    module = nn.Module()
    for name, tensor in tensors.items():
        is_wrapped = isinstance(tensor, nn.Parameter)
        module.register_parameter(name, tensor if is_wrapped else nn.Parameter(tensor, requires_grad=False))
    return module


def _torch_reads_old_pickles():
    saved = io.BytesIO()
    torch.save({}, saved, _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(saved.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


READS_OLD_PICKLES = _torch_reads_old_pickles()
needs_old_pickles = pytest.mark.skipif(not READS_OLD_PICKLES, reason="this torch reads only zipped files safely")
ZIPPED = [True, pytest.param(False, marks=needs_old_pickles)]
