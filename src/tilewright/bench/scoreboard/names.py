"""The names that the scoreboard shares with scripts/time_unsloth.py, which must import Unsloth before Dynamo."""

from tilewright.bench.models.subjects import QWEN3_8B

GROUP = "scoreboard"
LORA_SUBJECT = QWEN3_8B
LORA_PADDED, LORA_JOINED = [f"LoRA on {rows} rows, {LORA_SUBJECT.name}" for rows in ("padded", "joined")]
# For each of Unsloth's batchings, the jobs where it is a rival, and its name there. Its trainer joins rows by default.
UNSLOTH_PLACES = {
    "padded": {LORA_PADDED: "Unsloth"},
    "padding-free": {LORA_PADDED: "Unsloth on joined rows", LORA_JOINED: "Unsloth"},
}
