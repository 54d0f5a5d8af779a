"""The handler on torch's structured trace log. It writes each record to the inspections that it belongs to."""

import contextlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from respool._common.patches import Patches

_LOGGER = "torch.__trace"
_ID_KEYS = ("compiled_autograd_id", "frame_id", "frame_compile_id")
# Torch prints a graph or describes a tensor for each of these, which takes half of all that its log costs.
_UNREAD = ("describe_", "before_", "after_", "fx_graph_runnable")
_SOURCES_OF_UNREAD = ("torch._subclasses.meta_utils", "torch._inductor.compile_fx")


class Log:
    """A file in the format of TORCH_TRACE."""

    def __init__(self, path: Path, keep_lowerings: bool) -> None:
        self.path = path
        self.thread = threading.current_thread()
        self.problems: dict[str, None] = {}
        self.lowerings: list[Any] = []  # for each record of a lowering: the GraphLowering, or None
        self.keep_lowerings = keep_lowerings
        self._file = path.open("ab")

    def write(self, text: str) -> None:
        try:
            self._file.write(text.encode(errors="replace"))
            self._file.flush()
        except OSError as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.problems[f"{type(error).__name__}: {error}"] = None

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:
            self.fail(error)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.logs: list[Log] = []
        self._process = 0
        self._undo = contextlib.ExitStack()
        self._patches = Patches()
        self._unfiltered: list[str] = []
        self._hooks: Any = None  # they need torch, which a script may never import
        self._starters: dict[tuple[Any, ...], threading.Thread] = {}  # by compile id

    def add(self, log: Log) -> None:
        if not self.logs:
            self._install()
        self.logs.append(log)
        log.write(_line({"artifact": {"name": "respool_start"}}, None, time.time(), __name__, 0))
        # Torch names each file once in a process, and by a number from then on.
        for name, number in list(getattr(sys.modules.get("torch._logging.structured"), "INTERN_TABLE", {}).items()):
            log.write(_line({"str": [name, number]}, None, time.time(), __name__, 0))

    def remove(self, log: Log) -> None:
        self.logs.remove(log)
        if not self.logs:
            self._undo.close()
            self._hooks = None
            self._starters.clear()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() != self._process or not self.logs:
            return
        try:
            self._take(record)
        except Exception as error:
            self._fail(error)

    def _install(self) -> None:
        self._process = os.getpid()
        logger = logging.getLogger(_LOGGER)
        # Torch's own handler removes itself at its first record, which would make the one after it miss that record.
        logger.handlers = [self, *logger.handlers]
        self._undo.callback(logger.removeHandler, self)
        # Scripts silence libraries with logging.disable and logging.config.
        patches, self._unfiltered = self._patches, list(_SOURCES_OF_UNREAD)
        self._undo.callback(patches.undo)
        patches.wrap(logger, "isEnabledFor", lambda original, level: True)
        patches.wrap(logger, "handle", lambda original, record: (self.handle if logger.disabled else original)(record))

    def _take(self, record: Any) -> None:
        metadata = record.metadata
        compile_id = tuple(map(metadata.get, _ID_KEYS))
        if "dynamo_start" in metadata or compile_id not in self._starters or set(compile_id) == {None}:
            self._starters[compile_id] = threading.current_thread()
        logs = self.logs if "str" in metadata else self._logs_of(self._starters[compile_id])
        text = _line(metadata, record.payload, record.created, record.filename, record.lineno)
        for log in logs:
            log.write(text)

        for module in list(self._unfiltered):
            if hasattr(sys.modules.get(module), "trace_structured"):
                self._unfiltered.remove(module)
                self._patches.wrap(sys.modules[module], "trace_structured", self._unless_unread)
        hooks = self._hooks or self._watch()
        name = metadata.get("artifact", {}).get("name")
        if "dynamo_start" in metadata or "dynamo_output_graph" in metadata:
            hooks.hook_dynamo()
        elif name == "inductor_post_grad_graph":
            hooks.hook_inductor()
        elif name == hooks.LOWERING:
            for log in logs:
                log.lowerings.append(hooks.live_lowering() if log.keep_lowerings else None)
        elif "inductor_output_code" in metadata:
            path = metadata["inductor_output_code"].get("filename")
            if path and hooks.live_lowering() is None and (saved := hooks.saved_lowering(path)):
                hooks.emit(hooks.LOWERING, saved, file=path, saved=True)

    def _unless_unread(self, trace: Any, name: str, metadata_fn: Any = dict, **options: Any) -> None:
        """Another handler, such as that of TORCH_TRACE, gets everything."""
        title = metadata_fn().get("name", "") if name == "artifact" else name
        if not title.startswith(_UNREAD) or logging.getLogger(_LOGGER).handlers != [self]:
            trace(name, metadata_fn, **options)

    def _watch(self) -> Any:
        from respool._inspect import hooks as hooks_module

        self._undo.enter_context(hooks_module.watching(self._fail))
        self._hooks = hooks_module
        return self._hooks

    def _logs_of(self, thread: threading.Thread) -> list[Log]:
        """A thread with an inspection of its own is hidden from those of other threads, except the main one."""
        if all(log.thread is not thread for log in self.logs):
            return self.logs
        return [log for log in self.logs if log.thread in (thread, threading.main_thread())]

    def _fail(self, error: Exception) -> None:
        for log in list(self.logs):
            log.fail(error)


_handler = _Handler()


@contextlib.contextmanager
def recording(log: Log) -> Iterator[None]:
    lock: Any = _handler.lock
    try:
        with lock:
            _handler.add(log)
        yield
    finally:
        with lock:
            _handler.remove(log)
        log.close()


def _line(metadata: dict[str, Any], payload: str | None, created: float, file: str, line: int) -> str:
    stamp = f"{time.strftime('%m%d %H:%M:%S', time.gmtime(created))}.{int(created % 1 * 1e6):06d}"
    fields = json.dumps({**metadata, "thread": threading.current_thread().name}, ensure_ascii=False, default=repr)
    body = "" if payload is None else "\t" + payload.replace("\n", "\n\t") + "\n"
    return f"V{stamp} {os.getpid()} {file}:{line}] {fields}\n{body}"
