import itertools

import pytest

from respool._model.entries import SLOT
from tests.comfyui import stand_in
from tests.comfyui.stand_in import Patcher, sample
from tests.support.twins import assert_same, summary


class Workflow:
    """Has a loaded model, and an untouched one for the same workflows without the node."""

    def __init__(self, node, shown, **options):
        self._node, self.shown = node, shown
        self.loaded, self.plain = Patcher(**options), Patcher(**options)

    def accelerate(self, patcher, node_id="7"):
        (output,) = getattr(self._node(), self._node.FUNCTION)(model=patcher, node_id=node_id)
        return output

    def check(self, patcher, plain=None, **options):
        """Compares one run's latents. Returns for each step whether all its calls replayed whole."""
        eager_calls = []

        def note(step):
            counts = summary(patcher.model.diffusion_model)
            eager_calls.append(counts["calls"] - counts["replayed_calls"])

        actual = sample(patcher, on_step=note, **options)
        assert_same(actual, sample(plain or self.plain, **options))
        assert not any(SLOT in vars(module) for module in patcher.model.diffusion_model.modules())
        assert self.shown.pop()[1].startswith("respool: Denoiser replayed")
        return [before == after for before, after in itertools.pairwise(eager_calls)]


@pytest.fixture
def package(monkeypatch):
    shown = []
    package = stand_in.load_custom_node(monkeypatch, shown)
    package.workflow = lambda **options: Workflow(package.NODE_CLASS_MAPPINGS["RespoolAccelerate"], shown, **options)
    return package
