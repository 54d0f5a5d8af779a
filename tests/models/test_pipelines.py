"""transformers' pipelines and sentence-transformers' models are accelerated in place, with or without a budget."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

import respool
from tests.support.twins import summary

pytestmark = [pytest.mark.hub, pytest.mark.parametrize("share", [None, 0.8], ids=["resident", "budget"])]

TEXTS = [" ".join(["the tide turned late"] * count) for count in (1, 4, 2, 6, 3, 9, 5, 7, 8, 10, 11, 12)]


def check(target, model, share, device, job):
    expected = [job(target, text) for text in TEXTS]
    size = sum(weight.nbytes for weight in model.parameters())
    libraries = 0 if device == "cpu" else 1 << 30
    assert respool.accelerate(target, budget=share and int(share * size) + libraries) is target
    np.testing.assert_equal([job(target, text) for text in TEXTS], expected)
    account = summary(target)
    assert account["replayed_calls"] >= account["calls"] / 2 > 0, str(respool.explain(target))
    assert libraries or (account["memory"]["streamed_bytes"] > 0) == bool(share)
    assert respool.restore(target) is target
    np.testing.assert_equal(job(target, TEXTS[0]), expected[0])
    assert summary(target)["calls"] == 0


def test_a_pipeline_that_classifies(share, device):
    pipe = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", device=device)
    check(pipe, pipe.model, share, device, lambda pipe, text: (pipe(text), pipe.tokenizer.tokenize(text)))


def test_a_pipeline_that_generates(share, device):
    pipe = pipeline("text-generation", "distilbert/distilgpt2", device=device)
    check(pipe, pipe.model, share, device, lambda pipe, text: pipe(text, max_new_tokens=4, do_sample=False))


def test_a_sentence_transformer(share, device):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
    check(model, model, share, device, lambda model, text: model.encode([text, "a short one"]))


def test_a_cross_encoder(share, device):
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=device)
    check(
        model, model, share, device, lambda model, text: model.predict([("when?", text), ("what turned?", "a wheel")])
    )
