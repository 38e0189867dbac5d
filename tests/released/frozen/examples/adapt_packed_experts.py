"""Trains LoRA adapters on gpt-oss while its experts stay frozen and packed in MXFP4. It needs `peft`.

python examples/adapt_packed_experts.py --model openai/gpt-oss-20b --output adapters
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai/gpt-oss-20b", help="an MXFP4 checkpoint on the Hub, or a folder")
parser.add_argument("--output", default="adapters", help="the folder to save to")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--learning-rate", type=float, default=1e-3)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = tw.moe.load_gpt_oss(args.model, dtype=torch.bfloat16, device_map=device)
tw.enable()
print(tw.patch(model))

model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])).train()
model.print_trainable_parameters()
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], args.learning_rate)

# One random sequence to learn by heart. Put your own batches here.
tokens = torch.randint(model.config.vocab_size, (1, args.length), device=device)
losses = []
for step in range(args.steps):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    print(f"step {step}: loss {losses[-1]:.3f}")
model.save_pretrained(args.output)
