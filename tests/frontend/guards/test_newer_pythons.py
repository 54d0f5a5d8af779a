"""Guards see the state that Python has had only since 3.12, 3.13 or 3.14."""

import functools
import subprocess
import sys
import textwrap
import types
import typing

import pytest
import torch

from tests.support.twins import Twins, follow

REPLAYS = ["steps"] * 2


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"new in Python 3.{minor}")


def defined(source, **names):
    """The variables of a Python module with this text, which older versions could not parse."""
    module = types.ModuleType("defined")
    vars(module).update(names)
    exec(textwrap.dedent(source), vars(module))
    return module


ANNOTATED = {
    "class": lambda: defined("class owner:\n scale: int").owner,
    "function": lambda: defined("def owner(scale: int): pass").owner,
    "module": lambda: defined("scale: int"),
}


@pytest.mark.parametrize("kind", ANNOTATED)
def test_an_edit_of_annotations(kind):
    owner = ANNOTATED[kind]()
    assert follow(lambda: len(owner.__annotations__), lambda: owner.__annotations__.update(shift=int)) == REPLAYS


@pytest.mark.parametrize("kind", ANNOTATED)
def test_an_edit_of_annotations_that_a_library_reads(kind):
    owner = ANNOTATED[kind]()
    assert follow(lambda: len(typing.get_type_hints(owner)), lambda: owner.__annotations__.update(shift=int))


@pytest.mark.parametrize("kind", ANNOTATED)
def test_new_annotations(kind):
    owner = ANNOTATED[kind]()
    assert follow(lambda: len(owner.__annotations__), lambda: setattr(owner, "__annotations__", {})) == REPLAYS


@since(14)
@pytest.mark.parametrize("kind", ANNOTATED)
def test_a_new_function_for_annotations(kind):
    owner = ANNOTATED[kind]()
    assert follow(lambda: len(owner.__annotate__(1)), lambda: setattr(owner, "__annotate__", lambda _: {})) == REPLAYS


@since(14)
@pytest.mark.parametrize("source", ["class owner:\n scale: SIZE", "def owner(scale: SIZE): pass"])
def test_a_global_that_deferred_annotations_name(source):
    module = defined(source, SIZE=2)
    owner = module.owner
    assert follow(lambda: owner.__annotate__(1)["scale"], lambda: setattr(module, "SIZE", 3)) == REPLAYS


@pytest.mark.parametrize("kind", ANNOTATED)
def test_annotations_that_others_ask_for_cost_no_replay(kind):
    owner = ANNOTATED[kind]()
    twins = Twins(lambda x: (x * len(owner.__name__)).relu())
    twins.settle(lambda: (torch.rand(4),))
    assert list(owner.__annotations__) == ["scale"]
    twins.settle(lambda: (torch.rand(4),), calls=1)


@since(12)
@pytest.mark.parametrize("source", ["class owner[T]: pass", "def owner[T](): pass"])
def test_type_parameters(source):
    owner = defined(source).owner
    assert follow(lambda: len(owner.__type_params__), lambda: setattr(owner, "__type_params__", ())) == REPLAYS


@since(13)
def test_the_name_of_a_property():
    owner = property(len)
    assert follow(lambda: len(owner.__name__), lambda: setattr(owner, "__name__", "other")) == REPLAYS


@since(14)
def test_a_placeholder_in_a_partial():
    scales = [2]
    pick = functools.partial(lambda index, items: items[index], functools.Placeholder, scales)
    assert follow(lambda: pick(0), lambda: scales.insert(0, 3)) == REPLAYS


@since(14)
def test_a_template_string_that_the_call_makes():
    module = defined("def read(): return t'{SCALES[0]}'.values[0]", SCALES=[2])
    assert follow(module.read, lambda: module.SCALES.insert(0, 3)) == REPLAYS


@since(14)
def test_a_template_string_that_is_state():
    module = defined("SCALES = [2]; TEMPLATE = t'{SCALES}'\ndef read(): return TEMPLATE.interpolations[0].value[0]")
    assert follow(module.read, lambda: module.SCALES.insert(0, 3)) == REPLAYS


@since(14)
def test_a_size_in_a_template_string():
    twins = Twins(defined("def forward(x): return (x * t'{x.shape[0]:>4}'.interpolations[0].value).relu()").forward)
    for rows in range(2, 12):
        twins(torch.randn(rows, 3))
    assert twins.replayed >= 6


def test_a_store_through_the_locals_of_a_frame_is_eager():
    def read():
        scale = 1
        sys._getframe().f_locals["scale"] = len(scales)
        return scale + len(scales)

    scales = [2]
    assert follow(read, lambda: scales.append(3)) == ["eager"] * 2


@since(14)
def test_filters_of_warnings_that_are_in_a_context():
    script = """
        import warnings, pytest, torch
        from tests.support.twins import Twins

        torch.set_grad_enabled(False)
        in_op = Twins(lambda x: (x[:1].var() * 2).nan_to_num())
        in_python = Twins(lambda x: warnings.warn("old") or x * 2 + 1)
        with warnings.catch_warnings(action="ignore"):
            for twins in (in_op, in_python):
                twins.settle(lambda: (torch.randn(4),))
        for twins in (in_op, in_python):
            with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
                twins.fast(torch.randn(4))
        with warnings.catch_warnings(action="always", record=True) as shown:
            in_python.fast(torch.randn(4))
        assert [str(each.message) for each in shown] == ["old"]
    """
    subprocess.run([sys.executable, "-X", "context_aware_warnings=1", "-c", textwrap.dedent(script)], check=True)
