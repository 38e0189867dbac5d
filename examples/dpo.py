"""Teaches a model to prefer right sums to wrong ones, with TRL's DPOTrainer.

python examples/dpo.py --output tuned
"""

import argparse
import copy

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--output", default="tuned", help="the folder to save to")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=16)
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
tw.enable()
tw.patch(model)
reference = copy.deepcopy(model)  # a copy is patched too, and one that the trainer loaded would not be

pairs = [
    {"prompt": f"{a} + {b} =", "chosen": f" {a + b}", "rejected": f" {a + b + 1}"} for a in range(40) for b in range(40)
]
options = DPOConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=1e-5,
    bf16=torch.cuda.is_available(),
    logging_steps=max(args.steps // 10, 1),
    save_strategy="no",
    report_to=[],
)
tokenizer = AutoTokenizer.from_pretrained(args.model)
trainer = DPOTrainer(model, reference, options, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)
trainer.train()
trainer.save_model()
print(tw.report())
