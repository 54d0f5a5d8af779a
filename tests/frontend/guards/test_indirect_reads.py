"""State that a forward reaches without spelling out its name, or that C code reads for it."""

import abc
import collections.abc
import copy
import decimal
import functools
import importlib
import inspect
import itertools
import locale
import logging
import operator
import os
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, follow, summary

REPLAYS, EAGER = ["steps"] * 2, ["eager"] * 2
NAME = "".join(["fac", "tors"])  # no line that runs holds it


def first_list(values):
    return next(value for value in values if isinstance(value, list))


def by_attrgetter(owner):
    getter = operator.attrgetter(f"inner.{NAME}")
    holder = types.SimpleNamespace(inner=owner)
    return lambda: getter(holder)[0]


def by_format(owner):
    template = f"{{0.{NAME}[0]:d}}"
    return lambda: int(template.format(owner))


def by_format_from_c(owner):
    template = f"{{config.{NAME}[0]}}"
    return lambda: int(*map(template.format_map, [{"config": owner}]))


def by_getter_of_dict(owner):
    get = vars(type(owner))["__dict__"].__get__
    return lambda: get(owner)[NAME][0]


WAYS = {
    "vars": lambda owner: lambda: first_list(vars(owner).values())[0],
    "dict": lambda owner: lambda: owner.__dict__[NAME][0],
    "get of a sum": lambda owner: lambda end=NAME[3:]: owner.__dict__.get("fac" + end)[0],
    "get of an f-string": lambda owner: lambda end=NAME[3:]: owner.__dict__.get(f"fac{end}", None)[0],
    "getter of the dict": by_getter_of_dict,
    "attrgetter": by_attrgetter,
    "new attrgetter": lambda owner: lambda: operator.attrgetter(NAME)(owner)[0],
    "format": by_format,
    "format from C": by_format_from_c,
    "getattribute": lambda owner: lambda: type(owner).__getattribute__(owner, NAME)[0],
}
OWNERS = {"class": lambda: type("Config", (), {}), "module": lambda: types.ModuleType("config")}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", OWNERS)
def test_an_edit_inside_an_attribute_that_is_not_named(kind, way):
    owner = OWNERS[kind]()
    setattr(owner, NAME, [2])
    assert follow(WAYS[way](owner), lambda: getattr(owner, NAME).insert(0, 3)) == REPLAYS


@pytest.mark.parametrize("make", [types.SimpleNamespace, *OWNERS.values()])
def test_an_iterator_in_a_dict_that_specialised_code_reads(make):
    owner = make()
    setattr(owner, NAME, itertools.count())

    def forward(x):
        return x * (next(owner.__dict__[NAME]) // 1000) + 1

    forward.__code__ = forward.__code__.replace()  # which nothing has specialised or traced
    for _ in range(200):
        forward(torch.ones(4))
    fast = respool.accelerate(forward)
    for _ in range(10):
        fast(torch.ones(4))
    assert next(getattr(owner, NAME)) == 210


def test_a_new_attribute_of_a_module_that_is_read_whole():
    module = types.ModuleType("config")
    assert follow(lambda: len(vars(module)), lambda: setattr(module, NAME, 1)) == REPLAYS


def test_unreadable_state_behind_vars_is_eager():
    options = types.SimpleNamespace(**{NAME: np.ones(1 << 15)})
    read = lambda: float(next(iter(vars(options).values()))[0])  # noqa: E731
    assert follow(read, lambda: getattr(options, NAME).fill(3)) == EAGER


LOOKUPS = {
    "subscript": lambda name: sys.modules[name],
    "get": lambda name: sys.modules.get(name),
    "import_module": importlib.import_module,
    "__import__": lambda name: __import__(name),
    "alias": lambda name, table=sys.modules: table[name],
}


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_module_under_a_computed_name(lookup, replaces, monkeypatch):
    def install(scale):
        monkeypatch.setitem(sys.modules, NAME + "_2", module := types.ModuleType("settings"))
        module.scale = scale
        return module

    first, find = install(2), LOOKUPS[lookup]
    change = functools.partial(install, 3) if replaces else functools.partial(setattr, first, "scale", 3)
    assert follow(lambda: find(f"{NAME}_{2}").scale, change) == REPLAYS
    assert type(sys.modules) is dict


def test_whether_a_module_is_loaded(monkeypatch):
    assert follow(lambda: 2 + (NAME in sys.modules), lambda: monkeypatch.setitem(sys.modules, NAME, sys)) == REPLAYS


def test_going_through_all_modules_is_eager(monkeypatch):
    read = lambda: 2 + (NAME in list(sys.modules))  # noqa: E731
    assert follow(read, lambda: monkeypatch.setitem(sys.modules, NAME, sys)) == EAGER


class Prompt:
    def __init__(self):
        self.text = torch.randn(4)


KEYS = {
    "hash of a tuple": lambda prompt: hash((1, prompt.text)),
    "hash of an object": lambda prompt: hash((frozenset([prompt]), 1)),
    "arithmetic": lambda prompt: -id(prompt.text),
    "method": lambda prompt: -prompt.text.__hash__(),
}


@pytest.mark.parametrize("key", KEYS)
def test_a_cache_whose_key_is_made_from_an_id(key):
    def forward(x, prompt):
        if (made := KEYS[key](prompt)) not in cache:
            cache[made] = prompt.text.sin()
        return (x + cache[made]).relu()

    cache, prompts, fast = {}, [Prompt(), Prompt()], respool.accelerate(forward)
    for prompt in prompts:
        before = summary(fast)["replayed_calls"]
        for x in torch.randn(WARM_UP + 4, 4).unbind():
            assert_same(fast(x.clone(), prompt), (x + prompt.text.sin()).relu())
        assert summary(fast)["replayed_calls"] > before


def test_a_set_of_arguments_needs_no_identity():
    Twins(lambda x, y: x * len({x, y}) + 1).settle(lambda: (torch.randn(4), torch.randn(4)))


def test_decimals_are_eager():
    third = decimal.Decimal(1)
    for read in (lambda: float(decimal.Decimal(2) / 3), lambda: float(third / 3)):
        with decimal.localcontext() as context:
            assert follow(read, functools.partial(setattr, context, "prec", 2)) == EAGER


def test_a_class_that_reads_the_clock_is_eager():
    twins = Twins(lambda x: (np.datetime64("now"), x * 2 + 1)[1])
    for _ in range(WARM_UP + 2):
        twins(torch.randn(4))
    assert "it makes a numpy.datetime64" in str(respool.explain(twins.fast))


def test_a_class_that_is_registered_with_an_abc():
    base, option = abc.ABCMeta("Base", (), {}), Prompt()
    assert follow(lambda: 2 + isinstance(option, base), lambda: base.register(Prompt)) == REPLAYS


def test_a_class_that_comes_to_match_as_a_sequence():
    def read():
        match option:
            case [*_]:
                return 3
        return 2

    option = type("Empty", (), {"__len__": lambda self: 0})()
    assert follow(read, lambda: collections.abc.Sequence.register(type(option))) == REPLAYS


def raise_and_look():
    try:
        raise KeyError
    except KeyError as error:
        return error.__context__


@pytest.mark.parametrize("look", [sys.exception, lambda: sys.exc_info()[1], raise_and_look])
def test_the_exception_that_the_caller_handles(look):
    twins = Twins(lambda x: x * (2 if look() is None else 3) + 1)
    twins.settle(lambda: (torch.randn(4),))
    try:
        raise ValueError
    except ValueError:
        twins(torch.randn(4))
    twins.settle(lambda: (torch.randn(4),), calls=1)


def test_numpys_error_state():
    twins = Twins(lambda x: x.clamp(max=float(np.float32(1) / np.float32(0))) + 1)
    with np.errstate(divide="ignore"):
        twins.settle(lambda: (torch.randn(4),))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        twins.fast(torch.randn(4))


def test_a_warning_of_an_op_that_becomes_an_error():
    twins = Twins(lambda x: (x[:1].var() * 2).nan_to_num())
    with warnings.catch_warnings(action="ignore"):
        twins.settle(lambda: (torch.randn(4),))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="degrees of freedom"):
        twins.fast(torch.randn(4))


def test_each_locale_has_its_own_plan():
    twins, old = Twins(lambda x: x * len(f"{1000:n}") + 1), locale.setlocale(locale.LC_ALL)
    try:
        for name in ("C", "C.UTF-8"):
            locale.setlocale(locale.LC_ALL, name)
            twins.settle(lambda: (torch.randn(4),))
    finally:
        locale.setlocale(locale.LC_ALL, old)
    assert summary(twins.fast)["plans"] == 2


def test_a_kernel_of_aten_that_is_replaced_later():
    twins = Twins(lambda x: x.neg() * 2 + 1)
    twins.settle(lambda: (torch.randn(4),))
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("neg", lambda x: x * 5, "CPU")
        assert_same(twins(torch.ones(4)), torch.full((4,), 11.0))
    twins.settle(lambda: (torch.randn(4),), calls=1)


def test_a_c_function_that_only_map_calls(tmp_path):
    paths = [str(tmp_path)]
    assert follow(lambda: 2 + len(*map(os.listdir, paths)), (tmp_path / "file").touch) == EAGER


def test_annotations_that_only_inspect_reads():
    def function(scale: 2):
        pass

    read = lambda: inspect.signature(function).parameters["scale"].annotation  # noqa: E731
    assert follow(read, lambda: function.__annotations__.update(scale=3)) == REPLAYS


def test_any_attribute_of_a_logger_that_the_model_names():
    logger = logging.Logger("first")
    assert follow(lambda: len(logger.name), lambda: setattr(logger, "name", "second")) == REPLAYS


def test_a_first_attribute_of_a_table_of_hooks():
    layer = nn.Identity()
    read = lambda: getattr(layer._forward_hooks, "scale", 2)  # noqa: E731
    assert follow(read, lambda: setattr(layer._forward_hooks, "scale", 3)) == REPLAYS


def test_properties_that_no_guard_reads_are_eager():
    weight, array = torch.ones(2, requires_grad=True), np.ones(2)
    assert follow(lambda: 2 + bool(weight._backward_hooks), lambda: weight.register_hook(copy.copy)) == EAGER
    assert follow(lambda: 2 + array.flags.writeable, lambda: array.setflags(write=False)) == EAGER
    assert follow(lambda: 2 + weight.is_shared(), weight.share_memory_) == EAGER


@pytest.mark.parametrize("size", [None, 1, 8])
def test_a_cache_that_is_filled_in_every_call_is_eager(size):
    noise = functools.lru_cache(size)(lambda count: torch.randn(count))
    fast = respool.accelerate(lambda x: x.relu() + noise(4))
    for _ in range(WARM_UP + 3):
        noise.cache_clear()
        assert_same(fast(torch.zeros(4)), noise(4))
    assert "fills the lru_cache" in str(respool.explain(fast))


def test_a_cache_that_only_the_first_call_fills_replays():
    scale = functools.lru_cache(lambda count: count / 2)
    Twins(lambda x: x * scale(len(x)) + 1).settle(lambda: (torch.randn(4),), calls=WARM_UP + 1)


def test_a_full_cache_that_gives_its_link_the_old_key_again():
    noise = functools.lru_cache(1)(lambda count: [torch.randn(count)])
    twins = Twins(lambda x: x.relu() + noise(4)[0])
    for _ in range(3):
        noise(4)
        twins.settle(lambda: (torch.randn(4),))
        noise(5)


@pytest.mark.parametrize(("width", "depth"), [(1, 200_000), (2, 60)])
def test_tuples_that_are_nested_deeply(width, depth):
    model = nn.Linear(4, 4)
    twins = Twins(model)
    model.history = functools.reduce(lambda inner, _: (inner,) * width, range(depth), ())
    twins.settle(lambda: (torch.randn(4),))


SCRIPTING = """
import torch, respool
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return x.sigmoid() * x

torch.set_grad_enabled(False)
model, x = respool.accelerate(nn.Sequential(nn.Linear(4, 4), Gate())), torch.randn(2, 4)
for convert in (torch.jit.script, lambda model: torch.jit.trace(model, x)) * 2:
    converted, before = convert(model), respool.explain(model).to_dict()["replayed_calls"]
    for _ in range(5):
        assert torch.equal(converted(x), model(x))
    assert respool.explain(model).to_dict()["replayed_calls"] > before
"""


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_an_accelerated_model_can_be_scripted(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPTING)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
