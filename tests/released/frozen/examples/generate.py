"""Answers a prompt with a small pretrained model.

python examples/generate.py "What is a tile?"
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)

tw.enable()
print(tw.patch(model))

text = args.prompt
if tokenizer.chat_template:
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
inputs = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").to(device)
tokens = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
