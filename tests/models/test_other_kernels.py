"""Models with Liger's kernels and with SageAttention replay whole, with the bits of their own eager results."""

import pytest
import torch
from torch import nn

import respool
from tests.support.twins import Twins, summary

pytestmark = pytest.mark.gpu


def assert_replays_as_a_graph_and_at_new_sizes(model, make):
    twins = Twins(model.to("cuda", torch.bfloat16).eval())
    twins.settle(lambda: (make(200),))
    assert summary(twins.fast)["regions"][0]["mode"] == "graph", respool.explain(twins.fast)
    before = twins.replayed
    for tokens in range(201, 213):
        twins(make(tokens))
    assert twins.replayed - before >= 8, respool.explain(twins.fast)


def test_a_llama_with_ligers_kernels(monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from transformers.models.llama import LlamaConfig, modeling_llama

    monkeypatch.setattr(modeling_llama, "LlamaRMSNorm", liger.LigerRMSNorm)
    monkeypatch.setattr(modeling_llama, "LlamaMLP", liger.LigerSwiGLUMLP)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", liger.liger_rotary_pos_emb)
    config = LlamaConfig(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=99,
        use_cache=False,
    )
    model = modeling_llama.LlamaModel(config)
    assert_replays_as_a_graph_and_at_new_sizes(model, lambda tokens: torch.randint(99, (2, tokens), device="cuda"))


def test_an_attention_layer_with_sageattention():
    sageattn = pytest.importorskip("sageattention").sageattn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = nn.Linear(128, 384), nn.Linear(128, 128)

        def forward(self, x):
            q, k, v = self.before(x).unflatten(-1, (3, 2, 64)).unbind(2)
            return x + self.after(sageattn(q, k, v, tensor_layout="NHD").flatten(2))

    assert_replays_as_a_graph_and_at_new_sizes(
        Attention(), lambda tokens: torch.randn(2, tokens, 128).cuda().bfloat16()
    )
