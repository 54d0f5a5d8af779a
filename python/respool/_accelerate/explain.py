"""The engine's account of its regions, as a few lines for people and as a dict for programs."""

import os
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from respool._accelerate.explain_fallbacks import MAX_LINES, Fallbacks, ancestors, name_in
from respool._common.precisions import PRECISIONS
from respool._common.sizes import show

_MAX_NAMES = 6

Description = dict[str, Any]


def headline(title: str, replayed: int, calls: int, share: float) -> str:
    return f"{title} replayed {replayed} of {_count(calls, 'call')} whole, and {share:.0%} of the ops of the last one."


def _mode(region: Description) -> str:
    if region["last_scripted"]:
        return "steps"
    if region["last_replayed"] and region["plans"]:
        return "graph" if region["plans"][0]["graph"] else "steps"
    return "eager" if region["reason"] else "warming"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def _time(microseconds: float) -> str:
    return f"{microseconds / 1000:.2f} ms" if microseconds >= 1000 else f"{microseconds:.0f} us"


def _varying(regions: Iterable[Description]) -> list[str]:
    return list(dict.fromkeys(name for region in regions for script in region["scripts"] for name in script["varies"]))


class Explanation:
    """The state of an accelerated model at the moment of `respool.explain`."""

    def __init__(
        self,
        title: str,
        regions: list[tuple[str, bool, Description]],
        problem: str | None,
        budgets: Sequence[Description] = (),
        parts: Mapping[str, object] | None = None,
        shares_budget: bool = False,
    ) -> None:
        # The modules of a pipeline, or one module or function. Their plans die with them.
        self._parts = {name: weakref.ref(part) for name, part in (parts or {}).items()} if regions else {}
        self._budgets, self._shares_budget = budgets, shares_budget
        self._is_accelerated = bool(regions)
        self._title = title
        self._problem = problem
        self._roots = [region for _, is_root, region in regions if is_root]
        self._regions = {path: region for path, _, region in regions if region["calls"]}
        self._plans = [plan for region in self._regions.values() for plan in region["plans"] if plan["trusted"]]
        self._most_called = max(
            self._regions.items(), key=lambda item: (item[1]["budgeted_calls"], item[1]["uploaded_bytes"]), default=None
        )
        # A submodule that took over for a while is of no interest once a module around it replays, or has stopped it.
        replaying = {
            path for path, region in self._regions.items() if region["last_replayed"] or region["parts_are_slower"]
        }
        self._regions = {path: each for path, each in self._regions.items() if replaying.isdisjoint(ancestors(path))}
        eager = [path for path, region in self._regions.items() if _mode(region) == "eager"]
        has_parts = all(isinstance(part, torch.nn.Module) for part in (parts or {}).values())
        self._fallbacks = Fallbacks(title, self._regions, eager, has_parts)

    def to_dict(self) -> dict[str, Any]:
        busiest = max(self._roots, key=lambda root: root["calls"], default=None)
        launches: Counter[tuple[str, tuple[str, ...], str]] = Counter()
        for plan in self._plans:
            for name, ops, count in plan["kernels"]:
                launches[name, tuple(ops), PRECISIONS[plan["precision"]]] += count
        advice = self._fallbacks.advice()
        regions = [
            {
                "module": path,
                "mode": _mode(region),
                "reason": region["reason"] if path in advice else "",
                "where": region["where"],
                "advice": advice.get(path, ""),
            }
            for path, region in self._regions.items()
        ]
        if self._problem:
            regions = [{"module": "", "mode": "eager", "reason": self._problem, "where": "", "advice": ""}]
        return {
            "calls": sum(root["calls"] for root in self._roots),
            "replayed_calls": sum(root["replayed_calls"] for root in self._roots),
            "replayed_op_share": busiest["last_share"] if busiest else 0.0,
            "plans": len(self._plans),
            "scripts": sum(len(region["scripts"]) for region in self._regions.values()),
            "varies": _varying(self._regions.values()),
            "regions": regions,
            "kernels": [
                {"name": name, "family": "native", "precision": precision, "ops": list(ops), "launches": count}
                for (name, ops, precision), count in launches.most_common()
            ],
            "failed_trials": self._failed_trials(),
            "memory": self._memory(),
        }

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes each plan that the model has now: its tape, what each pass left of it, and its kernels' sources.

        Returns the folder, or the `run-N` inside it that was used so as not to replace a file of yours.
        """
        from respool._accelerate import explain_files

        parts = {name: part() for name, part in self._parts.items()}
        if any(part is None for part in parts.values()):
            raise RuntimeError(f"respool: {self._title} has been deleted, and its plans with it")
        return explain_files.save(parts, str(self), Path(folder))

    def __getstate__(self) -> dict[str, Any]:
        """A copy says the same, but has no plans to save."""
        return vars(self) | {"_parts": {}}

    def _memory(self) -> dict[str, int]:
        if self._budgets:
            uploaded = self._most_called[1]["uploaded_bytes"] if self._most_called else 0
            totals = {key: sum(budget[key] for budget in self._budgets) for key in self._budgets[0]}
            return totals | {"uploaded_bytes": uploaded}
        resident = sum(max((p["state_bytes"] for p in r["plans"]), default=0) for r in self._regions.values())
        return {
            "device_peak_bytes": resident + max((plan["scratch_bytes"] for plan in self._plans), default=0),
            "resident_bytes": resident,
            "streamed_bytes": 0,
            "pinned_bytes": 0,
        }

    def _failed_trials(self) -> list[Description]:
        """One for each op, type and device, with a line that has it."""
        scripts = [script for region in self._regions.values() for script in region["scripts"]]
        found: dict[tuple[str, str, str], Description] = {}
        for trial in (trial for owner in self._plans + scripts for trial in owner["failed_trials"]):
            found.setdefault((trial["op"], trial["dtype"], trial["device"]), dict(trial))
        return list(found.values())

    def __str__(self) -> str:
        if self._problem:
            return f"respool: {self._title} runs eager: {self._problem}"
        if not self._is_accelerated:
            return f"respool: {self._title} is not accelerated."
        if not self._roots and not self._regions:
            return f"respool: {self._title} has had no call of its own. Explain the accelerated model that it is in."
        if not self._regions:
            return f"respool: {self._title} has not been called yet."
        lines = [self._headline(), *self._gain_lines(), *self._script_lines(), *self._budget_lines()]
        lines += self._fallbacks.lines()
        lines += [
            f"The submodules of {name_in(self._title, path)} run eager too: it was slower with their replays."
            for path, region in self._regions.items()
            if region["parts_are_slower"] and not region["last_replayed"]
        ]
        if warming := [path for path, region in self._regions.items() if _mode(region) == "warming"]:
            names = (
                [name_in(self._title, path) for path in warming] if len(warming) <= 3 else [f"{len(warming)} modules"]
            )
            subject = f"{', '.join(names)} {'is' if len(warming) == 1 else 'are'}"
            lines.append(f"{subject} warming up: replay starts with the fourth call of a kind.")
        if precision := max((plan["precision"] for plan in self._plans), default=0):
            lines.append(
                f"Its kernels are chosen under `{PRECISIONS[precision]}`, so its results are not eager's bits."
            )
        for key, loss in (("fusion_problem", "No ops are fused"), ("graph_problem", "A CUDA graph is not used")):
            lines += [f"{loss}: {problem}." for problem in sorted({plan[key] for plan in self._plans if plan[key]})]
        return "\n".join(f"respool: {line}" for line in lines + self._trial_lines())

    __repr__ = __str__

    def _headline(self) -> str:
        if any(root["calls"] for root in self._roots):
            summary = self.to_dict()
            return headline(self._title, summary["replayed_calls"], summary["calls"], summary["replayed_op_share"])
        outermost = {
            path: each for path, each in self._regions.items() if self._regions.keys().isdisjoint(ancestors(path))
        }
        replayed, calls = (sum(region[key] for region in outermost.values()) for key in ("replayed_calls", "calls"))
        tally = f"replayed {replayed} of {_count(calls, 'call')} whole"
        if "" in outermost:
            return f"{self._title} {tally}. It is a part of an accelerated model."
        return f"{self._title} was used through its submodules, which {tally}."

    def _trial_lines(self) -> list[str]:
        if not (failed := self._failed_trials()):
            return []
        names = [
            f"{trial['op']} in {trial['dtype']}" + (f" ({os.path.basename(trial['where'])})" if trial["where"] else "")
            for trial in failed
        ]
        devices = " and ".join(dict.fromkeys(trial["device"] for trial in failed))
        return [
            f"Fusion failed its trial for {_some(names)}: the bits were not those of torch {torch.__version__} on "
            f"{devices}, or the trial had no memory. Torch's own kernels run there, so results are right and only "
            "some speed is lost."
        ]

    def _gain_lines(self) -> list[str]:
        replaying = {
            p: r for p, r in self._regions.items() if _mode(r) in ("graph", "steps") and not r["last_scripted"]
        }
        roots = {path: r for path, r in replaying.items() if any(r is root for root in self._roots)}
        lines = [
            f"{name_in(self._title, path)} replays "
            f"{'as a CUDA graph' if _mode(region) == 'graph' else 'step by step'}: {self._gain([region['plans'][0]])}"
            for path, region in roots.items()
        ]
        if parts := [region["plans"][0] for path, region in replaying.items() if path not in roots]:
            lines.append(
                f"{_count(len(parts), 'submodule')} replay{'s' if len(parts) == 1 else ''}: {self._gain(parts)}"
            )
        return lines

    def _script_lines(self) -> list[str]:
        lines = []
        if scripted := {path: region for path, region in self._regions.items() if region["last_scripted"]}:
            subject = (
                f"{name_in(self._title, next(iter(scripted)))} replays"
                if len(scripted) == 1
                else f"{len(scripted)} submodules replay"
            )
            is_compiling = any(region["is_compiling"] for region in scripted.values())
            until = "its plan is compiled" if is_compiling else "a size has come often enough for a plan"
            lines.append(f"{subject} from a script, until {until}.")
            if any(script["steady_runs"] for region in scripted.values() for script in region["scripts"]):
                lines.append("The stretches of it that keep their sizes have plans.")
        if names := _varying(self._regions.values()):
            lines.append(f"What varies: {_some(names)}.")
        obstacles = {
            (region["script_obstacle"], os.path.basename(region["script_obstacle_where"])): path
            for path, region in self._regions.items()
            if region["script_obstacle"] and not region["is_compiling"] and _mode(region) != "eager"
        }
        for (obstacle, where), path in list(obstacles.items())[:MAX_LINES]:
            lines.append(
                f"{name_in(self._title, path)} warms up anew for each size: {obstacle}{f' ({where})' if where else ''}."
            )
        return lines

    @staticmethod
    def _gain(plans: list[Description]) -> str:
        ops, steps, eager, replay = (sum(p[key] for p in plans) for key in ("ops", "steps", "eager_us", "replay_us"))
        kernels = sum(count for plan in plans for *_, count in plan["kernels"])
        return (
            f"{_count(ops, 'op')} in {_count(steps, 'step')}, {kernels} of them fused kernels; "
            f"{_time(replay)} where {'its script' if plans[0]['of_script'] else 'eager'} took {_time(eager)}."
        )

    def _budget_lines(self) -> list[str]:
        lines = []
        for budget in self._budgets:
            size = {key.removesuffix("_bytes"): show(count) for key, count in budget.items()}
            uses = {"resident": "resident weights", "staging": "staging", "activation": "activations",
                    "library": "CUDA's libraries and graphs"}  # fmt: skip
            shares = ", ".join(f"{size[key]} {use}" for key, use in uses.items() if budget[key + "_bytes"])
            shared = ", shared with other models" if self._shares_budget else ""
            lines.append(f"budget {size['budget']}{shared}: {shares}; the peak so far is {size['device_peak']}.")
            if budget["streamed_bytes"]:
                pinned = f", with {size['pinned']} of pinned memory" if budget["pinned_bytes"] else ""
                lines.append(f"{size['streamed']} of {'their ' if shared else ''}weights are streamed{pinned}.")
        if self._most_called and (uploaded := self._most_called[1]["uploaded_bytes"]):
            lines.append(f"The last call of {name_in(self._title, self._most_called[0])} uploaded {show(uploaded)}.")
        return lines
