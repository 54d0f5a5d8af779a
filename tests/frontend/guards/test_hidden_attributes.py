"""Guards see state that is in no ordinary `__dict__`: in an object's C part, in a C type's dict, or in a slot."""

import contextvars
import functools
import inspect
import operator
import sys
import threading
import types
import typing
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch

import respool
from tests.support.twins import WARM_UP, assert_same, follow, summary

CALLS = WARM_UP + 3


def new_function():
    def function(scale=2, *, shift=2):
        return scale + shift

    return function


def with_slot(base):
    return type("Slotted", (base,), {"__slots__": ("count",)})


def mode_with(effect):
    """Calls a forward that has the effect `CALLS` times, and returns how it ran."""
    fast = respool.accelerate(lambda x: (effect(), x * 2 + 1)[1])
    for _ in range(CALLS):
        assert_same(fast(torch.ones(4)), torch.full((4,), 3.0))
    return summary(fast)["regions"][0]["mode"]


OWNERS = {
    "lru_cache": lambda: functools.lru_cache(new_function()),
    "OrderedDict": OrderedDict,
    "TypeVar": lambda: typing.TypeVar("T"),
    "tensor with a slot": lambda: torch.ones(1).as_subclass(with_slot(torch.Tensor)),
    "module with a slot": lambda: with_slot(types.ModuleType)("slotted"),
    "thread-local with a slot": lambda: with_slot(threading.local)(),
}


@pytest.mark.parametrize("kind", OWNERS)
def test_an_attribute_that_is_added_later(kind):
    owner = OWNERS[kind]()
    assert follow(lambda: getattr(owner, "count", 2), lambda: setattr(owner, "count", 3)) == ["steps"] * 2


@pytest.mark.parametrize("kind", OWNERS)
def test_an_attribute_that_counts_calls(kind):
    owner = OWNERS[kind]()
    owner.count = 0
    assert mode_with(lambda: setattr(owner, "count", owner.count + 1)) == "eager"
    assert owner.count == CALLS


def test_an_attribute_of_an_ordered_dict_that_is_an_argument():
    fast, options = respool.accelerate(lambda x, options: x * options.scale + 1), OrderedDict()
    for options.scale in [2.0] * CALLS + [3.0] * CALLS:
        assert_same(fast(torch.ones(4), options), torch.full((4,), options.scale + 1))
    assert summary(fast)["replayed_calls"] == 2 * (CALLS - WARM_UP) + 1  # a script takes the second scale


FIELDS = {
    "__name__": "other",
    "__qualname__": "other",
    "__module__": "other",
    "__doc__": "other",
    "__defaults__": (30,),
    "__kwdefaults__": {"shift": 30},
    "__annotations__": {"scale": int},
}


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_of_a_function_that_is_not_called(field):
    function = new_function()
    modes = follow(lambda: len(str(getattr(function, field))), lambda: setattr(function, field, FIELDS[field]))
    assert modes == ["steps"] * 2


@pytest.mark.parametrize("field", FIELDS)
def test_a_store_to_a_field_is_redone_when_undone(field):
    function, value = new_function(), FIELDS[field]
    first = getattr(function, field)
    fast = respool.accelerate(lambda x: (setattr(function, field, value), x * 2 + 1)[1])
    for _ in range(CALLS):
        fast(torch.ones(4))
    assert summary(fast)["replayed_calls"] > 0
    setattr(function, field, first)
    fast(torch.ones(4))
    assert getattr(function, field) == value


def a_function_at_the_address_of_an_old_one():
    def named(name):
        function = new_function()
        function.__name__ = name
        return function

    options = types.SimpleNamespace(activation=named("relu"))

    def change():
        del options.activation
        options.activation = named("gelu_new")

    return lambda: len(options.activation.__name__), change


def a_signature():
    function = new_function()
    return (
        lambda: inspect.signature(function).parameters["shift"].default,
        lambda: function.__kwdefaults__.update(shift=3),
    )


def the_code_of_a_function():
    function = new_function()
    return lambda: function.__code__.co_argcount, lambda: setattr(function, "__code__", (lambda a, b: 0).__code__)


def the_annotations_of_a_function():
    function = new_function()
    return lambda: len(function.__annotations__), lambda: function.__annotations__.update(scale=int)


def the_closure_of_a_function():
    cell = types.CellType(2)
    function = types.FunctionType((lambda: cell).__code__, {}, closure=(cell,))
    return lambda: function.__closure__[0].cell_contents, lambda: setattr(cell, "cell_contents", 3)


def the_name_of_a_class():
    instance = type("Config", (), {})()
    return lambda: len(type(instance).__name__), lambda: setattr(type(instance), "__name__", "Other")


def the_text_of_a_class():
    config = type("Config", (), {})
    return lambda: len(str(config)), lambda: setattr(config, "__qualname__", "Other")


def the_annotations_of_a_class():
    config = type("Config", (), {"__annotations__": {}})
    return lambda: len(config.__annotations__), lambda: config.__annotations__.update(scale=int)


def the_defaults_of_a_method_that_c_calls():
    def keys(self, names="a"):
        return names

    table = type("Config", (), {"keys": keys, "__getitem__": lambda self, key: 0})()
    return lambda: len({**table}), lambda: setattr(keys, "__defaults__", ("ab",))


def an_array_interface():
    interface = dict(shape=(2,), typestr="|u1", data=bytes(8), version=3)
    array = type("Config", (), {"__array_interface__": interface})()
    return lambda: len(np.asarray(array)), lambda: interface.update(shape=(3,))


def the_bounds_of_an_equal_range():
    options = types.SimpleNamespace(frames=range(0, 3, 2))
    return lambda: options.frames.stop, lambda: setattr(options, "frames", range(0, 4, 2))


def the_origin_of_an_alias():
    config = type("Config", (list,), {"scale": 2})
    alias = config[int]
    return lambda: alias.__origin__.scale, lambda: setattr(config, "scale", 3)


def the_getattr_of_a_module():
    module = types.ModuleType("lazy")
    module.__getattr__ = lambda name: 2
    return lambda: module.scale, lambda: setattr(module, "__getattr__", lambda name: 3)


def the_key_of_an_itemgetter():
    key = type("Key", (), {"position": 0, "__index__": lambda self: self.position})()
    pick = operator.itemgetter(key)
    return lambda: pick((2, 3)), lambda: setattr(key, "position", 1)


def the_shape_of_a_gradient():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    return lambda: len(weight.grad), lambda: setattr(weight.grad, "data", torch.ones(3))


@pytest.mark.parametrize(
    "case",
    [
        a_function_at_the_address_of_an_old_one,
        a_signature,
        the_code_of_a_function,
        the_annotations_of_a_function,
        the_closure_of_a_function,
        the_name_of_a_class,
        the_text_of_a_class,
        the_annotations_of_a_class,
        the_defaults_of_a_method_that_c_calls,
        an_array_interface,
        the_bounds_of_an_equal_range,
        the_origin_of_an_alias,
        the_getattr_of_a_module,
        the_key_of_an_itemgetter,
        the_shape_of_a_gradient,
    ],
)
def test_state_in_the_c_part_of_an_object(case):
    assert follow(*case()) == ["steps"] * 2


class Table:
    """A method that is an object."""

    def __init__(self, items):
        self.items = items

    def __get__(self, instance, owner):
        return self

    def __call__(self, key):
        return self.items[key]


@pytest.mark.parametrize(
    "method",
    [
        lambda items: items.__getitem__,
        Table,
        lambda items: functools.partialmethod(lambda self, items, key: items[key], items),
    ],
    ids=["builtin", "object", "partialmethod"],
)
def test_a_special_method_that_is_no_function(method):
    items = [2]
    table = type("Config", (), {"__getitem__": method(items)})()
    assert follow(lambda: table[0], lambda: items.insert(0, 3)) == ["steps"] * 2


def test_a_patch_of_the_tensor_class_where_no_tensor_is_given(monkeypatch):
    fast = respool.accelerate(lambda: torch.arange(4.0).neg() + 1)
    for sign in (-1, 1):
        for _ in range(CALLS):
            assert_same(fast(), torch.arange(4.0) * sign + 1)
        assert summary(fast)["regions"][0]["mode"] == "steps"
        monkeypatch.setattr(torch.Tensor, "neg", lambda self: self)


def test_the_recursion_limit():
    limit = sys.getrecursionlimit()
    try:
        assert follow(lambda: sys.getrecursionlimit(), lambda: sys.setrecursionlimit(limit + 1)) == ["steps"] * 2
    finally:
        sys.setrecursionlimit(limit)


def test_the_globals_of_a_function():
    table = {"scale": 2}
    function = types.FunctionType(new_function().__code__, table)
    # Naming them leads to the globals of other functions too, and so to `print`.
    assert follow(lambda: function.__globals__["scale"], lambda: table.update(scale=3)) == ["eager"] * 2


def test_a_list_of_subclasses_is_eager():
    base, kept = type("Base", (), {}), []
    assert follow(lambda: len(base.__subclasses__()), lambda: kept.append(type("New", (base,), {}))) == ["eager"] * 2


def test_a_copy_of_the_context_is_eager():
    variable = contextvars.ContextVar("new")
    assert follow(lambda: len(contextvars.copy_context()), lambda: variable.set(1)) == ["eager"] * 2


def test_a_list_that_only_c_code_holds():
    by_ufunc, by_callback = [], []
    append, reference = np.frompyfunc(by_ufunc.append, 1, 1), weakref.ref(new_function, by_callback.append)
    assert mode_with(lambda: append(1)) == mode_with(lambda: reference.__callback__(1)) == "eager"
    assert by_ufunc == by_callback == [1] * CALLS


def test_new_data_for_a_gradient():
    weight = torch.ones(4, requires_grad=True)
    weight.grad = torch.zeros(4)
    fast = respool.accelerate(lambda x: (setattr(weight.grad, "data", x * 2), x + 1)[1])
    for x in torch.rand(CALLS, 4).unbind():
        fast(x.clone())
        assert_same(weight.grad, x * 2)
    assert "it changes weight" in str(respool.explain(fast))


def test_a_forward_that_leaves_forward_gradients_off():
    fast = respool.accelerate(lambda x: (torch._C._set_fwd_grad_enabled(False), x * 2 + 1)[1])
    for _ in range(CALLS):
        fast(torch.ones(4))
        left_on = torch._C._is_fwd_grad_enabled()
        torch._C._set_fwd_grad_enabled(True)
        assert not left_on
    assert "leaves one of torch's modes changed" in str(respool.explain(fast))
