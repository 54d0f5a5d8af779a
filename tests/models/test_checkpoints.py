"""Published checkpoints, loaded by name, replay whole with eager's bits."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

from tests.support.twins import Twins

pytestmark = pytest.mark.hub

SENTENCES = [
    "The tape runs past the head.",
    "A second pass checks every bit of the first one.",
    "Nothing changed.",
    "Rain fell on the harbour all night.",
    "She counted the steps twice.",
    "Good morning.",
    "The last train leaves at nine.",
]


def load_twins(load):
    # Loaded weights can lie at any offset of a mapped file. A copy would align them, and that changes eager's bits.
    twins = Twins(load())
    twins.plain = load()
    return twins


def test_distilgpt2():
    twins = load_twins(lambda: AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    twins.settle(lambda: dict(input_ids=torch.randint(50000, (1, 12))))


def test_minilm_on_batches_padded_to_one_length():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    batches = (
        dict(tokenizer(SENTENCES[start : start + 2], padding="max_length", max_length=16, return_tensors="pt"))
        for start in range(len(SENTENCES) - 1)
    )
    load_twins(lambda: AutoModel.from_pretrained(name)).settle(lambda: next(batches))


def test_resnet_50():
    twins = load_twins(lambda: AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))
    twins.settle(lambda: dict(pixel_values=torch.randn(1, 3, 96, 96)))


def test_whisper_encoder():
    twins = load_twins(lambda: AutoModel.from_pretrained("openai/whisper-tiny").get_encoder())
    twins.settle(lambda: dict(input_features=torch.randn(1, 80, 3000)))
