"""Whatever a forward reads outside its arguments is guarded, or keeps it eager."""

import abc
import array
import builtins
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import importlib
import logging
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import respool
from tests.support.twins import WARM_UP, assert_same, summary

SCALE = 2.0
SETTINGS = {"scales": [2.0]}
GUARDED, ELUSIVE = [], []


def guarded(case):
    """`case` returns a function that reads a number, and one that changes it. Both before and after must replay."""
    GUARDED.append(case)


def elusive(case):
    """Like `guarded`, but it may run eager, with a reason."""
    ELUSIVE.append(case)


def new_class(*bases, **attributes):
    return type("Config", bases, attributes)


def new_module(patch, name):
    module = types.ModuleType(name)
    module.scale = module.scale_0 = 2.0
    patch.setitem(sys.modules, name, module)
    return module


@guarded
def a_global(patch):
    return lambda: SCALE, lambda: patch.setitem(globals(), "SCALE", 3.0)


@guarded
def an_item_deep_in_a_global(patch):
    patch.setitem(SETTINGS, "scales", [2.0])
    return lambda: SETTINGS["scales"][0], lambda: SETTINGS["scales"].insert(0, 3.0)


@guarded
def a_global_that_comes_to_shadow_a_builtin(patch):
    return lambda: round(2.2), lambda: patch.setitem(globals(), "round", lambda _: 3)


@guarded
def a_builtin(patch):
    patch.setattr(builtins, "injected", 2.0, raising=False)
    return lambda: injected, lambda: patch.setattr(builtins, "injected", 3.0)  # noqa: F821


@guarded
def a_closure_cell(patch):
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda: scale, change


@guarded
def a_default_argument(patch):
    def read(scale=2.0):
        return scale

    return read, lambda: setattr(read, "__defaults__", (3.0,))


@guarded
def a_keyword_default(patch):
    def read(*, scale=2.0):
        return scale

    return read, lambda: read.__kwdefaults__.update(scale=3.0)


@guarded
def reloaded_code(patch):
    def read():
        return 2.0

    return read, lambda: setattr(read, "__code__", (lambda: 3.0).__code__)


@guarded
def a_new_attribute_of_a_function_that_is_not_called(patch):
    def marked(): ...

    return lambda: getattr(marked, "scale", 2.0), lambda: setattr(marked, "scale", 3.0)


@guarded
def an_inherited_class_attribute(patch):
    base = new_class(scale=2.0)
    config = new_class(base)()
    return lambda: config.scale, lambda: setattr(base, "scale", 3.0)


@guarded
def an_instance_attribute_that_comes_to_shadow_the_class(patch):
    config = new_class(scale=2.0)()
    return lambda: config.scale, lambda: setattr(config, "scale", 3.0)


@guarded
def the_class_of_an_object(patch):
    config = new_class(scale=2.0)()
    return lambda: config.scale, lambda: setattr(config, "__class__", new_class(scale=3.0))


@guarded
def a_getattr_that_is_added_later(patch):
    config = new_class()()
    return lambda: getattr(config, "scale", 2.0), lambda: setattr(type(config), "__getattr__", lambda *_: 3.0)


@guarded
def a_slot(patch):
    config = new_class(__slots__=("scale",))()
    return lambda: getattr(config, "scale", 2.0), lambda: setattr(config, "scale", 3.0)


@guarded
def a_property(patch):
    config = new_class(scale=property(lambda self: self._hidden), _hidden=2.0)()
    return lambda: config.scale, lambda: setattr(config, "_hidden", 3.0)


@guarded
def a_cached_property(patch):
    config = new_class(scale=functools.cached_property(lambda self: self.source), source=2.0)()
    return lambda: config.scale, lambda: (setattr(config, "source", 3.0), delattr(config, "scale"))


@guarded
def a_dataclass_as_a_dict(patch):
    config = dataclasses.make_dataclass("Config", ["scale"])(2.0)
    return lambda: sum(vars(config).values()), lambda: setattr(config, "scale", 3.0)


@guarded
def an_enum_member(patch):
    size = enum.Enum("Size", {"SMALL": 2.0, "LARGE": 3.0})
    chosen = [size.SMALL]
    return lambda: chosen[0].value, lambda: chosen.insert(0, size.LARGE)


@guarded
def a_module_imported_inside(patch):
    module = new_module(patch, "hazard_settings")

    def read():
        from hazard_settings import scale

        return scale

    return read, lambda: setattr(module, "scale", 3.0)


@guarded
def an_environment_variable(patch):
    patch.delenv("HAZARD_SCALE", raising=False)
    return lambda: float(os.getenv("HAZARD_SCALE", "2")), lambda: patch.setenv("HAZARD_SCALE", "3")


@guarded
def a_context_variable(patch):
    variable = contextvars.ContextVar("scale", default=2.0)
    return lambda: variable.get(), lambda: variable.set(3.0)


@guarded
def a_thread_local(patch):
    local = threading.local()
    return lambda: getattr(local, "scale", 2.0), lambda: setattr(local, "scale", 3.0)


@guarded
def the_order_of_a_dict(patch):
    scales = {"a": 2.0, "b": 3.0}
    return lambda: next(iter(scales.values())), lambda: scales.update(a=scales.pop("a"))


@guarded
def the_order_of_an_ordered_dict(patch):
    scales = collections.OrderedDict(a=2.0, b=3.0)
    return lambda: next(iter(scales.values())), lambda: scales.move_to_end("a")


@guarded
def a_set(patch):
    enabled = {"a"}
    return lambda: 2.0 + ("b" in enabled), lambda: enabled.add("b")


@guarded
def a_deque(patch):
    scales = collections.deque([2.0, 3.0])
    return lambda: scales[0], scales.rotate


@guarded
def the_keywords_of_a_partial(patch):
    read = functools.partial(lambda scale: scale, scale=2.0)
    return read, lambda: read.keywords.update(scale=3.0)


@guarded
def a_weak_reference_that_dies(patch):
    owner = [new_class()()]
    reference = weakref.ref(owner[0])
    return lambda: 3.0 if reference() is None else 2.0, owner.clear


@guarded
def a_numpy_array(patch):
    scales = np.full(4, 2.0)
    return lambda: float(np.mean(scales[::2])), lambda: scales.fill(3.0)


@guarded
def typed_buffers(patch):
    parts = array.array("d", [1.0]), bytearray(b"\1"), ctypes.c_double(0.0)
    return lambda: parts[0][0] + parts[1][0] + parts[2].value, lambda: setattr(parts[2], "value", 1.0)


@guarded
def an_attribute_of_a_tensor(patch):
    weight = torch.nn.Parameter(torch.ones(1))
    return lambda: getattr(weight, "scale", 2.0), lambda: setattr(weight, "scale", 3.0)


@guarded
def the_version_of_a_tensor(patch):
    weight = torch.ones(1)
    return lambda: 2.0 + weight._version, lambda: weight.mul_(1)


@guarded
def the_grad_of_a_tensor(patch):
    weight = torch.nn.Parameter(torch.ones(1))
    return lambda: 2.0 if weight.grad is None else 3.0, lambda: setattr(weight, "grad", torch.ones(1))


@guarded
def a_single_dispatch_registry(patch):
    scale = functools.singledispatch(lambda _: 2.0)
    return lambda: scale(1), lambda: scale.register(int, lambda _: 3.0)


@guarded
def a_registered_key_for_state_inside_c(patch):
    interface, config = abc.ABCMeta("Interface", (), {}), new_class()()
    read = respool.register_key(lambda: 2.0 + isinstance(config, interface))
    return read, lambda: interface.register(type(config))


@elusive
def a_computed_name_on_a_class(patch):
    config, layer = new_class(scale_0=2.0), 0
    return lambda: getattr(config, f"scale_{layer}"), lambda: setattr(config, "scale_0", 3.0)


@elusive
def a_computed_name_of_a_class_default(patch):
    config, layer = new_class(scale_0=2.0)(), 0
    return lambda: getattr(config, f"scale_{layer}"), lambda: setattr(type(config), "scale_0", 3.0)


@elusive
def a_computed_name_on_a_module(patch):
    module, layer = new_module(patch, "hazard_settings"), 0
    return lambda: getattr(module, f"scale_{layer}"), lambda: setattr(module, "scale_0", 3.0)


@elusive
def every_attribute_of_a_class(patch):
    config = new_class(gain=2.0)
    return lambda: sum(v for v in vars(config).values() if type(v) is float), lambda: setattr(config, "gain", 3.0)


@elusive
def a_stored_attrgetter(patch):
    config, getter = new_class(gain=2.0), operator.attrgetter("gain")
    return lambda: getter(config), lambda: setattr(config, "gain", 3.0)


@elusive
def a_module_found_by_a_dotted_name(patch):
    module = new_module(patch, "hazard.settings")
    return lambda: importlib.import_module("hazard.settings").scale, lambda: setattr(module, "scale", 3.0)


@elusive
def a_global_through_globals(patch):
    return lambda: globals()["scale".upper()], lambda: patch.setitem(globals(), "SCALE", 3.0)


@elusive
def a_global_through_eval(patch):
    return lambda: eval("SCALE + 0"), lambda: patch.setitem(globals(), "SCALE", 3.0)


@elusive
def an_lru_cache_that_is_cleared(patch):
    source = [2.0]
    read = functools.lru_cache(lambda: source[0])
    return read, lambda: (source.insert(0, 3.0), read.cache_clear())


@elusive
def a_large_numpy_array(patch):
    scales = np.full(1 << 14, 2.0)
    return lambda: float(scales[-1]), lambda: scales.fill(3.0)


@elusive
def the_level_of_a_logger(patch):
    logger = logging.getLogger("hazard.level")
    logger.setLevel(logging.ERROR)
    return lambda: 2.0 + logger.isEnabledFor(logging.DEBUG), lambda: logger.setLevel(logging.DEBUG)


@elusive
def a_lock_that_is_taken(patch):
    lock = threading.Lock()
    return lambda: 2.0 + lock.locked(), lock.acquire


@elusive
def a_switch_of_torch_that_no_kernel_reads(patch):
    quantized = torch.backends.quantized
    other = next(engine for engine in quantized.supported_engines if engine != quantized.engine)
    return lambda: 2.0 + (quantized.engine == other), lambda: patch.setattr(quantized, "engine", other)


def run_through_change(case, patch):
    """Yields explain's account before the change and after it."""
    read, change = case(patch)
    fast = respool.accelerate(lambda x: (x * read()).relu() + 1)
    for scale in (2.0, 3.0):
        for _ in range(WARM_UP + 3):
            x = torch.rand(4)
            assert_same(fast(x), x * scale + 1, f"the result for {scale}")
        yield summary(fast)["regions"][0]
        if scale == 2.0:
            change()


@guarded
def the_closure_of_an_autograd_function(patch):
    scales = [2.0]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * scales[0]

    return lambda: Scale.apply(torch.ones(())), lambda: scales.insert(0, 3.0)


@guarded
def the_closure_of_an_lru_cache_that_misses(patch):
    scales = [2.0]
    read = functools.lru_cache(maxsize=0)(lambda: scales[0])
    return lambda: read(), lambda: scales.insert(0, 3.0)


@guarded
def a_cached_special_method(patch):
    scales = [2.0]
    table = new_class(__getitem__=functools.cache(lambda self, key: scales[0]))()
    return lambda: table[0], lambda: (scales.insert(0, 3.0), type(table).__getitem__.cache_clear())


@elusive
def a_closure_that_only_c_code_holds(patch):
    scales = [2.0]
    read = np.frompyfunc(lambda value: value * scales[0], 1, 1)
    return lambda: float(read(1.0)), lambda: scales.insert(0, 3.0)


@guarded
def a_gradient_that_is_replaced(patch):
    weight, kept = torch.ones((), requires_grad=True), [torch.tensor(2.0), torch.tensor(3.0)]
    weight.grad = kept[0]
    return lambda: weight.grad + 0 * kept[0], lambda: setattr(weight, "grad", kept[1])


@pytest.mark.parametrize("case", GUARDED)
def test_guarded_state_replays_before_and_after_a_change(case, monkeypatch):
    for region in run_through_change(case, monkeypatch):
        assert region["mode"] == "steps", region


@pytest.mark.parametrize("case", ELUSIVE)
def test_elusive_state_is_guarded_or_eager(case, monkeypatch):
    for region in run_through_change(case, monkeypatch):
        assert region["mode"] == "steps" or (region["reason"] and region["where"]), region
