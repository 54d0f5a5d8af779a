"""A language model's generate(), eager and under respool."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import respool

NAME = "distilbert/distilgpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).to(device)
prompt = tokenizer("The lighthouse keeper", return_tensors="pt").to(device)


def generate() -> str:
    tokens = model.generate(**prompt, max_new_tokens=16)
    return tokenizer.decode(tokens[0])


expected = generate()
respool.accelerate(model)
text = generate()

print(text)
print(respool.explain(model))
assert text == expected
