"""More shards than a process may have open files. A hard limit cannot be raised again, so each test forks."""

import multiprocessing
import os
import resource
import shutil

import pytest
import torch
from torch import nn

import respool
from tests.support.checkpoints import assert_same_model, fingerprint, save, save_sharded

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

SHARDS = 200


def layers():
    return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(SHARDS)))


@pytest.fixture
def source(tmp_path):
    source = layers()
    respool.check_meta(source, save_sharded(source, tmp_path, SHARDS))  # which loads the engine
    return source


def with_free_descriptors(count, hard, body):
    def child():
        torch.set_num_threads(1)
        soft = len(os.listdir("/proc/self/fd")) + count
        limits = (soft, soft if hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        body()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("options", [{}, dict(mmap=True), dict(budget="1GB", host_budget=0)])
@pytest.mark.parametrize(("free", "hard"), [(100, False), (100, True), (3, True)])
def test_they_load_and_may_then_be_deleted(tmp_path, source, free, hard, options):
    def body():
        model = respool.load_weights(respool.to_meta(layers()), tmp_path, "cpu", **options)
        shutil.rmtree(tmp_path)
        spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(free // 2)]
        assert_same_model(model, source)
        assert len(spare) == free // 2

    with_free_descriptors(free, hard, body)


def test_under_a_soft_limit_they_all_stay_open(tmp_path, source):
    def body():
        model = respool.load_weights(layers(), tmp_path, progress=lambda done, _: done or shutil.rmtree(tmp_path))
        assert_same_model(model, source)

    with_free_descriptors(100, False, body)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (os.unlink, "limit on open files, and cannot be opened again: No such file"),
        (lambda shard: save({"199.weight": torch.ones(16, 16)}, shard.with_name("new")).replace(shard), "was replaced"),
        (lambda shard: os.truncate(shard, 100), "truncated"),
        (lambda shard: os.utime(shard, ns=(0, 0)), "changed"),
    ],
)
def test_a_change_to_a_shard_that_could_not_stay_open_is_noticed(tmp_path, source, change, message):
    def body():
        model, shard = layers(), tmp_path / f"model-{SHARDS:05}-of-{SHARDS:05}.safetensors"
        before, changes = fingerprint(model), [change]
        with pytest.raises(respool.CheckpointError, match=f"tensor 199.weight: .*{message}"):
            respool.load_weights(model, tmp_path, progress=lambda *_: changes and changes.pop()(shard))
        assert fingerprint(model) == before

    with_free_descriptors(100, True, body)
