"""Fine-tunes LoRA adapters with TRL's SFTTrainer, on packed sums such as "12 + 30 = 42".

python examples/sft_lora.py --output tuned
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--output", default="tuned", help="the folder to save to")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=32)
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
tw.enable()
tw.patch(model)

sums = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(40) for b in range(40)]
options = SFTConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=5e-4,
    padding_free=True,  # each batch is one packed row
    max_length=None,
    bf16=torch.cuda.is_available(),
    logging_steps=max(args.steps // 10, 1),
    save_strategy="no",
    report_to=[],
)
trainer = SFTTrainer(
    model,
    options,
    train_dataset=Dataset.from_list(sums),
    processing_class=AutoTokenizer.from_pretrained(args.model),
    peft_config=LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()  # ordinary adapters, which load without Tilewright
print(tw.report())
