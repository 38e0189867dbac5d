"""Times Unsloth on the LoRA jobs of the fine-tuning benchmark, and prints a JSON line for each setting.

It is a process of its own because importing Unsloth changes transformers, and so would change every rival.
The batches, the optimizer and the step are the benchmark's. It needs no network, and works in a temporary folder.
With --json, its times join the LoRA rows that `tilewright bench scoreboard` has written to that file.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, nullcontext
from functools import partial
from importlib import import_module
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch

from tilewright.bench import runner
from tilewright.bench.models.jobs import JOBS, Request
from tilewright.bench.models.subjects import GEMMA3, QWEN3, QWEN3_8B, QWEN_MOE_12, Subject
from tilewright.bench.results import Results
from tilewright.bench.rivals import UNFINISHED, why_not_timed
from tilewright.bench.scoreboard.names import GROUP, LORA_SUBJECT, UNSLOTH_PLACES
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.tuning.timing import wall_time

SUBJECTS = {"qwen3-8b": QWEN3_8B, "qwen3-moe": QWEN_MOE_12, "qwen3-1.7b": QWEN3, "gemma3-1b": GEMMA3}
TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]  # the last three include experts
SETTLING_STEPS, TIMED_STEPS = 2, 5
DEVICE, GIB = "cuda", 2**30


def write_checkpoint(subject: Subject, folder: Path) -> tuple[list[dict[str, list[list[int]]]], float]:
    """Returns the benchmark's batches for it, and stock's loss on the first.

    Unsloth insists on a tokenizer, which never sees any text.
    Call it in another process. Transformers remembers a class once it has been built, and would then load that one
    in place of Unsloth's, without the fused loss.
    """
    from transformers import PreTrainedTokenizerFast

    model, requests = JOBS["padded"]._replace(subject=subject).prepare(DEVICE, tiny=False, seed=0)
    model.save_pretrained(folder)
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    tokenizers = import_module("tokenizers")
    words = tokenizers.models.WordLevel({token: i for i, token in enumerate(special.values())}, unk_token="<unk>")
    PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special).save_pretrained(folder)
    timed = requests[1 : 1 + SETTLING_STEPS + TIMED_STEPS]  # the benchmark spends the first on a check
    with torch.no_grad(), without_cudnn_attention():
        loss = model(**timed[0], use_cache=False).loss.item()
    return [{key: x.tolist() for key, x in request.items()} for request in timed], loss


def load(folder: Path, dropout: float, offloads: bool) -> tuple[Any, Any]:
    loader = import_module("unsloth").FastLanguageModel
    checkpointing = {"use_gradient_checkpointing": "unsloth" if offloads else True}
    model, tokenizer = loader.from_pretrained(
        str(folder), max_seq_length=2048, dtype=torch.bfloat16, load_in_4bit=False, **checkpointing
    )
    model = loader.get_peft_model(
        model, r=16, lora_alpha=8, lora_dropout=dropout, target_modules=TARGETS, **checkpointing
    )
    model.for_training(**checkpointing)
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)  # as its trainer does, through Accelerate
    return model, tokenizer


def without_padding(model: Any, tokenizer: Any, requests: list[Request]) -> list[Request]:
    """The same rows joined end to end by Unsloth's trainer, which does so by default on an H100."""
    trl, datasets = import_module("trl"), import_module("datasets")
    batches = [
        [{"input_ids": ids[mask == 1].tolist()} for ids, mask in zip(x["input_ids"], x["attention_mask"])]
        for x in requests
    ]
    settings = trl.SFTConfig(padding_free=True, bf16=True, dataset_num_proc=1, report_to="none")
    dataset = datasets.Dataset.from_list([row for batch in batches for row in batch])
    trainer = trl.SFTTrainer(model=model, args=settings, train_dataset=dataset, processing_class=tokenizer)
    joined = [trainer.data_collator([row | {"labels": row["input_ids"]} for row in batch]) for batch in batches]
    return [{key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in request.items()} for request in joined]


def measure(model: Any, requests: list[Request], resting: int) -> dict[str, Any]:
    """`resting` is the bytes that were allocated before this model was loaded, which its peak leaves out."""
    gc.collect()  # an earlier setting's optimizer
    step, checks = JOBS["padded"].stepper(model, False), []

    def run(request: Request) -> None:
        checks.append(step(request))

    times, peaks = [], []
    for request in requests:
        torch.cuda.reset_peak_memory_stats()
        times.append(round(wall_time([partial(run, request)]) / 1e3, 1))
        peaks.append(round((torch.cuda.max_memory_allocated() - resting) / GIB, 2))
    return {
        "median ms": median(times[-TIMED_STEPS:]),
        "peak GiB": max(peaks),
        "step ms": times,
        "step GiB": peaks,
        "GiB left out": round(resting / GIB, 2),
        "shapes": [list(x["input_ids"].shape) for x in requests],
        "loss and gradient norm": [[round(x.item(), 3) for x in pair] for pair in checks],
        "trained parameters": sum(x.numel() for x in model.parameters() if x.requires_grad),
    }


def record(file: Path, batching: str, us: float | None, note: str) -> None:
    """A failure never takes the place of a time.

    Only a time needs the card's name. Asking for it starts CUDA, before which Unsloth must set up the allocator.
    """
    results = Results.resume(file, {"card": torch.cuda.get_device_name(), "seed": 0} if us else {"seed": 0})
    if not any(results.find(GROUP, name) for name in UNSLOTH_PLACES[batching]):
        raise ValueError(f"{file} has no LoRA row; first run `tilewright bench scoreboard --only LoRA --json {file}`")
    for name, rival in UNSLOTH_PLACES[batching].items():
        if (row := results.find(GROUP, name)) and (us or not row.peers_us.get(rival)):
            row.peers_us[rival], row.notes[rival] = us, note
    results.write(file)


def time_setting(
    options: argparse.Namespace, folder: Path, requests: list[Request], loss: float, dropout: float
) -> None:
    """`loss` is stock's on the first batch. The adapters start at zero, so Unsloth's must agree."""
    runner.free_memory()
    resting = torch.cuda.memory_allocated()
    model, tokenizer = load(folder, dropout, not options.no_offload)
    for batching in options.batching:
        batches = requests if batching == "padded" else without_padding(model, tokenizer, requests)
        setting = vars(options) | {"dropout": dropout, "batching": batching, "unsloth": version("unsloth")}
        figures = measure(model, batches, resting)
        print(json.dumps(setting | figures, default=str), flush=True)
        runner.compare("Unsloth's loss", torch.tensor(figures["loss and gradient norm"][0][0]), torch.tensor(loss))
        if options.json:
            note = f"version {setting['unsloth']}, timed in a process of its own"
            record(options.json, batching, figures["median ms"] * 1e3, note)


def run(options: argparse.Namespace, subject: Subject) -> None:
    version("unsloth")  # raises before a checkpoint is written, if it is not installed
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # Unsloth and its trainer write to that folder
        os.environ["UNSLOTH_COMPILE_LOCATION"] = str(Path(scratch, "unsloth_compiled_cache"))
        folder = Path(scratch, options.model)
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            written = writer.submit(write_checkpoint, subject, folder)
            import_module("unsloth")  # before transformers, as it asks
        batches, loss = written.result()
        requests = [{key: torch.tensor(x, device=DEVICE) for key, x in batch.items()} for batch in batches]
        with nullcontext() if options.cudnn_attention else without_cudnn_attention():
            for dropout in options.dropout or [0.0 if "num_experts" in subject.sizes else 0.05]:
                time_setting(options, folder, requests, loss, dropout)


def run_for_scoreboard(options: argparse.Namespace, subject: Subject) -> None:
    for batching in options.batching:
        record(options.json, batching, None, UNFINISHED)
    try:
        run(options, subject)
    except Exception as error:
        for batching in options.batching:
            record(options.json, batching, None, why_not_timed(error))
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SUBJECTS)
    parser.add_argument("--dropout", type=float, action="append", help="repeatable; 0.05, or 0 with experts")
    parser.add_argument("--batching", choices=("padded", "padding-free"), nargs="+", help="padded, or both with --json")
    parser.add_argument("--layers", type=int, help="fewer layers, for a trial")
    parser.add_argument("--no-offload", action="store_true", help="keep checkpointed activations on the GPU")
    parser.add_argument("--cudnn-attention", action="store_true", help="allow it, which the benchmark does not")
    parser.add_argument("--json", type=lambda name: Path(name).absolute(), help="the scoreboard's results, to add to")
    options = parser.parse_args()
    options.batching = options.batching or (list(UNSLOTH_PLACES) if options.json else ["padded"])
    subject = SUBJECTS[options.model]
    if options.layers:
        subject = subject._replace(sizes=subject.sizes | {"num_hidden_layers": options.layers})
    if not options.json:
        run(options, subject)
    elif subject != LORA_SUBJECT or options.dropout:
        parser.error(f"the scoreboard's job is the whole of {LORA_SUBJECT.name}, at the default dropout")
    else:
        run_for_scoreboard(options, subject)


if __name__ == "__main__":
    main()
