"""Rewards right sums with TRL's GRPOTrainer. Its rollouts run in the replayed `generate`.

python examples/grpo.py --output tuned
"""

import argparse

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--output", default="tuned", help="the folder to save to")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--rollouts", type=int, default=16, help="of each prompt")
parser.add_argument("--tokens", type=int, default=8, help="in each rollout")
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
tw.enable()
tw.patch(model)


def is_right(completions, answer, **_):
    return [float(text.split()[:1] == [expected]) for text, expected in zip(completions, answer)]


questions = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in range(40) for b in range(40)]
options = GRPOConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.rollouts,
    num_generations=args.rollouts,
    max_completion_length=args.tokens,
    learning_rate=5e-6,
    bf16=torch.cuda.is_available(),
    logging_steps=max(args.steps // 10, 1),
    save_strategy="no",
    report_to=[],
)
tokenizer = AutoTokenizer.from_pretrained(args.model)
trainer = GRPOTrainer(model, is_right, options, train_dataset=Dataset.from_list(questions), processing_class=tokenizer)
trainer.train()
trainer.save_model()
print(tw.report())
