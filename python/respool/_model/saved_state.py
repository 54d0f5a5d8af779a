"""The state that calls can reach, each part saved before they first touch it."""

import os
import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from respool._loader.load import engine
from respool._model import reach, script_places, tensor_places, torch_settings
from respool._model.places import ORDER, Fields, Origin, Place, Table, default_generators, places_of
from respool._model.reach import Part, is_a
from respool._model.tensor_places import Memory, SharedMemory

Field = tuple[Place, Any]
State = dict[Field, Any]  # how it differs from what was saved

_MAX_COPIED_WEIGHTS = 256 << 20
_SHARE_OF_FREE_MEMORY = 0.25  # for copies of the other tensors, which are more likely to be written
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class SavedState:
    """Starts from the roots. What code reaches through its globals is added just before the line that names it."""

    def __init__(self, arguments: Iterable[Part], model: Part) -> None:
        self.places: list[Place] = []
        self.packages: dict[Place, str] = {}  # of the default generators and the settings, which have no other owner
        self.names: set[str] = set()  # that the lines which ran have used
        self._engine = engine().profiling
        self._walk = reach.Walk(self._engine.attributes_of)
        self._memories: dict[int, Memory] = {}
        self._shared: dict[int, str] = {}  # the names of storages that other processes may write
        self._namespaces: dict[int, Table] = {}
        self._modules: list[dict[str, Any]] = []  # the namespaces that code may ask for any name
        self._followed: set[tuple[int, str]] = set()
        self._caches: list[tuple[str, object, Origin]] = []
        self._pending: list[Any] = []  # classes and Python modules
        self._is_after_call = False
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._room = {True: _MAX_COPIED_WEIGHTS, False: max(int(free * _SHARE_OF_FREE_MEMORY), _MAX_COPIED_WEIGHTS)}
        for package, generator in default_generators():
            self._add([(f"{package}'s generator", generator)], Origin.ARGUMENT)
            self.packages |= {place: package for place in self.places if place.owner is generator}
        for place in torch_settings.places():
            self.places.append(place)
            self.packages[place] = "torch"
        self._add(arguments, Origin.ARGUMENT)
        self._add([model], Origin.PROGRAM)
        hooks = vars(torch.nn.modules.module).items()
        self._add([(name, table) for name, table in hooks if name.startswith("_global_")], Origin.PROGRAM)
        self._add_pending()

    def before_line(self, namespace: dict[str, Any], global_names: Iterable[str], names: Iterable[str]) -> None:
        new = set(names) - self.names
        self.names |= new
        self._follow(namespace, global_names)
        for module in list(self._modules) if new else ():
            self._follow(module, new & module.keys())
        self._add_pending()

    def add_module(self, module: object) -> None:
        self._add([("", module)], Origin.PROGRAM)
        self._add_pending()

    def add_born(self, state: State) -> None:
        """Adds the objects that a call has made and left behind."""
        self._is_after_call = True
        try:
            for (place, key), value in state.items():
                if place.holds_objects and key is not ORDER:
                    parts = value if key is None and is_a(place.owner, reach.SEQUENCES) else [value]
                    self._add([(place.title(key), part) for part in parts], place.origin)
            for name, cache, origin in list(self._caches):
                self._add(reach.hidden_parts_of(name, cache), origin)
        finally:
            self._is_after_call = False
        self._add_pending()

    def take_writes(self, engine: Any) -> dict[Place, int]:
        """How often the ops of the last call wrote each storage."""
        counts: dict[Place, int] = {}
        for tensor, before, count in engine.take_writes():
            key = self._engine.storage_id(tensor)
            if key not in self._memories and _is_shared(tensor):
                self.places.append(SharedMemory(self._shared.get(key, ""), tensor))
                continue
            if key not in self._memories:
                self._memories[key] = Memory("", tensor, before.view(torch.uint8))
                self.places.append(self._memories[key])
            elif before is not None:
                self._memories[key].offer(before)
            counts[self._memories[key]] = count
        return counts

    def changes(self, places: Iterable[Place], reads_memory: bool = True) -> State:
        state: State = {}
        for place in places:
            fields = place.assumed_changes() if isinstance(place, Memory) and not reads_memory else place.changes()
            # A module's globals are also those of much code that has nothing to do with the call.
            if fields and id(place.owner) in self._namespaces:
                fields = {key: value for key, value in fields.items() if self._may_name(key)}
            for key, value in fields.items():
                state[place, key] = value
        return state

    def _may_name(self, key: object) -> bool:
        """A computed name can be any but those under which torch.compile and the warnings keep their own."""
        is_computed = "globals" in self.names or "setattr" in self.names
        return key in self.names or (is_computed and not str(key).startswith("__"))

    def _add(self, roots: Iterable[Part], origin: Origin) -> None:
        places: list[Place] = []
        tensors: list[tuple[str, torch.Tensor]] = []
        value: Any
        for name, value in self._walk.onward(roots):
            if is_a(value, (type, types.ModuleType)):
                self._pending.append(value)
                continue
            places += places_of(name, value, self._walk.attributes_of)
            if is_a(value, torch._C.ScriptModule):
                places += script_places.places_of(value)
            if reach.is_cache(value):
                self._caches.append((name, value, origin))
            if is_a(value, torch.Tensor):
                tensors.append((name, value))
        for place in (*places, *self._places_of_tensors(tensors, origin)):
            place.origin, place.is_born = origin, self._is_after_call
            if not (place.problem and origin is Origin.LIBRARY):  # such as a count from which it takes ids
                self.places.append(place)

    def _places_of_tensors(self, tensors: list[tuple[str, torch.Tensor]], origin: Origin) -> list[Place]:
        places = [place for name, tensor in tensors for place in tensor_places.places_of(name, tensor)]
        dense = [(self._engine.bytes_under(t), name, t) for name, t in tensors if self._engine.is_dense(t)]
        for words, name, tensor in sorted(dense, key=lambda each: each[0].nbytes):
            key, is_weight = self._engine.storage_id(tensor), is_a(tensor, torch.nn.Parameter)
            if key in self._memories or not words.nbytes:
                continue
            # An argument that fills its storage is the caller's alone, as a batch from a DataLoader's worker is.
            if _is_shared(words) and not (origin is Origin.ARGUMENT and tensor.nbytes == words.nbytes):
                self._shared.setdefault(key, name)
                continue
            is_copied = words.nbytes <= self._room[is_weight] and not self._engine.is_paged(tensor)
            self._room[is_weight] -= words.nbytes * is_copied
            self._memories[key] = Memory.of(name, tensor, is_copied)
            places.append(self._memories[key])
        return places

    def _add_pending(self) -> None:
        while self._pending:
            value = self._pending.pop()
            if is_a(value, type):
                self._add_class(value)
            elif not reach.is_foundation(reach.package_of(value)):
                namespace = object.__getattribute__(value, "__dict__")
                self._modules.append(namespace)
                self._follow(namespace, self.names & namespace.keys())

    def _add_class(self, kind: type) -> None:
        if reach.is_foundation(reach.package_of(kind)) or kind.__flags__ & _IMMUTABLE:
            return
        place = Table(kind.__name__, kind, lambda: dict(vars(kind)), holds_attributes=True)
        place.origin = _origin_of(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
        self.places.append(place)
        self._add([*vars(kind).items(), *(("", base) for base in (*kind.__bases__, type(kind)))], place.origin)

    def _follow(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self._namespaces:
            place = self._namespaces[id(namespace)] = Table("", namespace, lambda: namespace, holds_attributes=True)
            place.origin = _origin_of(namespace)
            self.places.append(place)
        new = [name for name in names if (id(namespace), name) not in self._followed]
        self._followed.update((id(namespace), name) for name in new)
        if new:
            self._add([(name, namespace.get(name)) for name in new], self._namespaces[id(namespace)].origin)


def value_in(state: State, field: Field) -> Any:
    return state[field] if field in state else field[0].saved(field[1])


def difference(a: State, b: State) -> list[Field]:
    return [field for field in a | b if not field[0].same(value_in(a, field), value_in(b, field))]


def move(current: State, target: State) -> None:
    writes: dict[Place, Fields] = defaultdict(dict)
    for field in difference(current, target):
        writes[field[0]][field[1]] = value_in(target, field)
    for place, fields in writes.items():
        place.write(fields)


def _is_shared(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()  # which is true of all that is on a GPU


def _origin_of(namespace: dict[str, Any]) -> Origin:
    return Origin.LIBRARY if reach.is_library_file(str(namespace.get("__file__"))) else Origin.PROGRAM
