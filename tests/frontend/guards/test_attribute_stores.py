"""Guards see each way in which the interpreter stores an attribute, also once it has specialised the instruction."""

import pytest
import torch
from torch import nn

from tests.support.twins import Twins

HOT = 200  # runs after which an instruction is specialised


def instance_of(base, attributes=0):
    """Each has a class of its own, since instances of a class share the keys of their dicts."""
    owner = type("Owner", (base,), {})()
    for index in range(attributes):
        setattr(owner, f"field{index}", index)
    return owner


OWNERS = {
    "object": lambda: instance_of(object),
    "object with some attributes": lambda: instance_of(object, 5),
    "object with many attributes": lambda: instance_of(object, 40),
    "list": lambda: instance_of(list),
    "tensor": lambda: torch.ones(1),
    "module": lambda: instance_of(nn.Module),
}

STORES = {
    "assignment": "owner.style = value",
    "setattr": "setattr(owner, 'style', value)",
    "object's": "object.__setattr__(owner, 'style', value)",
    "item": "vars(owner)['style'] = value",
    "update": "vars(owner).update(style=value)",
    "deletion": "owner.style = value\n if not value: del owner.style",
    "new dict": "owner.__dict__ = {**vars(owner), 'style': value}",
    "refill": "old = vars(owner).copy(); vars(owner).clear(); vars(owner).update(old, style=value)",
}


def function_of(parameters, body):
    """New code, which nothing has specialised yet."""
    names = {}
    exec(f"def function({parameters}):\n {body}", names)
    return names["function"]


@pytest.mark.parametrize("way", STORES)
@pytest.mark.parametrize("kind", OWNERS)
def test_a_store_between_calls(kind, way):
    owner, store = OWNERS[kind](), function_of("owner, value", STORES[way])
    twins = Twins(lambda x: (x * len(getattr(owner, "style", ""))).relu() + 1)
    twins.settle(lambda: (torch.rand(4),))
    for old, new in [("", "a"), ("a", "bb"), ("bb", "")]:
        for _ in range(HOT):
            store(owner, old)
        twins(torch.rand(4))
        store(owner, new)
        twins(torch.rand(4))
    twins.settle(lambda: (torch.rand(4),), calls=20)


@pytest.mark.parametrize("kind", OWNERS)
def test_guarding_leaves_a_dict_as_it_was(kind):
    owner = OWNERS[kind]()
    owner.last, owner.style, owner.first = 1, "a", 2
    del owner.last
    owner.last = 3
    attributes = vars(owner)
    before, seen = list(attributes.items()), []
    twins = Twins(lambda x: (x * len(owner.style)).relu() + 1)
    for item in attributes.items():
        if seen:
            twins.settle(lambda: (torch.rand(4),))
        seen.append(item)
    assert vars(owner) is attributes and seen == before == list(attributes.items())


def test_the_dicts_of_instances_cost_a_check_no_more_than_others():
    def objects_checked(has_plain_dicts):
        model = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(8)])
        model.options = instance_of(object)
        for owner in [model.options, *model.modules()] if has_plain_dicts else []:
            owner.__dict__ = dict(vars(owner).items())
        Twins(model).settle(lambda: (torch.rand(4),))
        return [plan["unwatched_objects"] for plan in model._compiled_call_impl.describe()["plans"]]

    assert objects_checked(False) == objects_checked(True) != []
