"""Trains every weight of a Mixture-of-Experts model with Trainer, on sequences that count upwards.

python examples/finetune_moe.py --output tuned
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Trainer, TrainingArguments

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="a name on the Hub, or a folder; without one, a small random Qwen3-MoE")
parser.add_argument("--output", default="tuned", help="the folder to save to")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--length", type=int, default=32)
parser.add_argument("--learning-rate", type=float, default=1e-3)
args = parser.parse_args()

if args.model:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
else:
    sizes = {"vocab_size": 256, "hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    model = AutoModelForCausalLM.from_config(
        Qwen3MoeConfig(**sizes, head_dim=32, num_attention_heads=4, num_experts=16)
    )

tw.enable()
print(tw.patch(model))

vocabulary = min(model.config.vocab_size, 256)
sequences = (torch.arange(vocabulary)[:, None] + torch.arange(args.length)) % vocabulary
options = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=args.learning_rate,
    bf16=torch.cuda.is_available(),
    logging_steps=max(args.steps // 10, 1),
    save_strategy="no",
    report_to=[],
)
# The routers' logits add the loss that keeps the experts' loads even.
model.config.output_router_logits = True
trainer = Trainer(model, options, train_dataset=[{"input_ids": ids, "labels": ids} for ids in sequences])
trainer.train()
model.config.output_router_logits = False
trainer.save_model()  # an ordinary checkpoint, which loads without Tilewright
