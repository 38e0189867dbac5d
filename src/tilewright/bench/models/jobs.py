"""Users' jobs as seeded series of requests, the same in every process. Only torch and transformers are used here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.bench.models.subjects import LLAMA, NEW_TOKENS, PROMPT_TOKENS, QWEN2, QWEN3, Subject

Request = dict[str, Any]  # a model's keyword arguments
Step = Callable[[Request], list[Tensor]]  # serves one request, and returns values to check

_CHECKED_LOGITS = 4096
_FINE_TUNING_STEPS = 12
_ROW_FILL = (1.0, 0.9, 0.7, 0.5)


class Job(NamedTuple):
    subject: Subject
    requests: Callable[[Random, int, bool], list[Request]]  # (random numbers, vocabulary size, tiny)
    stepper: Callable[[Any, bool], Step]  # (model, tiny)
    trains: bool = False

    def prepare(self, device: str, tiny: bool, seed: int) -> tuple[Any, list[Request]]:
        model = self.subject.build(device, tiny, seed)
        requests = self.requests(Random(seed), model.config.vocab_size, tiny)
        return model, [on_device(request, device) for request in requests]


def on_device(request: Request, device: str) -> Request:
    return {key: x.to(device) if isinstance(x, Tensor) else x for key, x in request.items()}


def padded_batch(lengths: list[int], vocabulary: int, *, left: bool) -> Request:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(1, vocabulary, mask.shape) * mask, "attention_mask": mask}


def labelled(batch: Request) -> Request:
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def language_loss(model: Any, request: Request) -> Tensor:
    return model(**request, use_cache=False).loss


def _one_prompt(draw: Random, vocabulary: int, tiny: bool) -> list[Request]:
    return [padded_batch([4 if tiny else PROMPT_TOKENS], vocabulary, left=True)]


def _mixed_prompts(draw: Random, vocabulary: int, tiny: bool) -> list[Request]:
    """A batch's longest prompt is drawn first. Otherwise nearly every batch would be padded to the limit."""
    count, max_batch, shortest, limit = (3, 2, 2, 6) if tiny else (61, 12, 20, 1500)
    requests = []
    for _ in range(count):
        batch, longest = draw.randint(1, max_batch), draw.randint(shortest, limit)
        lengths = [longest, *(draw.randint(shortest, longest) for _ in range(batch - 1))]
        requests.append(padded_batch(lengths, vocabulary, left=True))
    return requests


def _padded_rows(draw: Random, vocabulary: int, tiny: bool) -> list[Request]:
    requests = []
    for longest in draw.sample(range(4, 9), 4) if tiny else draw.sample(range(960, 1088), _FINE_TUNING_STEPS):
        batch = padded_batch([round(longest * fill) for fill in _ROW_FILL[:: 3 if tiny else 1]], vocabulary, left=False)
        requests.append(labelled(batch))
    return requests


def _joined_rows(draw: Random, vocabulary: int, tiny: bool) -> list[Request]:
    """The padded job's rows, end to end."""
    from transformers import DataCollatorWithFlattening

    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batches = [zip(batch["input_ids"], batch["attention_mask"]) for batch in _padded_rows(draw, vocabulary, tiny)]
    return [collate([{"input_ids": ids[mask == 1].tolist()} for ids, mask in rows]) for rows in batches]


def packed_documents(
    draw: Random, vocabulary: int, tiny: bool, tokens: int = 8000, steps: int = _FINE_TUNING_STEPS
) -> list[Request]:
    from transformers import DataCollatorWithFlattening

    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    steps, tokens, shortest, longest = (min(steps, 4), tokens // 1000, 2, 5) if tiny else (steps, tokens, 400, 1600)
    requests = []
    for _ in range(steps):
        lengths: list[int] = []
        total = tokens - draw.randrange(shortest)
        while (room := total - sum(lengths)) > longest:
            lengths.append(draw.randint(shortest, min(longest, room - shortest)))
        requests.append(collate([{"input_ids": draw.choices(range(vocabulary), k=n)} for n in (*lengths, room)]))
    return requests


def _generator(model: Any, tiny: bool, new_tokens: int, **sampling: Any) -> Step:
    """Only the first token's logits are checked, since later ones depend on which tokens were chosen."""
    model.eval()
    options = {"max_new_tokens": 2 if tiny else new_tokens, "pad_token_id": 0, **sampling}

    def step(request: Request) -> list[Tensor]:
        result = model.generate(**request, **options, output_logits=True, return_dict_in_generate=True)
        return [result.logits[0][-1, :_CHECKED_LOGITS]]

    return step


def _trainer(model: Any, tiny: bool) -> Step:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step(request: Request) -> list[Tensor]:
        loss = language_loss(model, request)
        loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach(), gradient_norm]

    return step


JOBS = {
    "startup": Job(LLAMA, _one_prompt, partial(_generator, new_tokens=NEW_TOKENS, do_sample=False)),
    "waiting": Job(QWEN2, _mixed_prompts, partial(_generator, new_tokens=8, do_sample=True, top_p=0.9)),
    "padded": Job(QWEN3, _padded_rows, _trainer, trains=True),
    "padding-free": Job(QWEN3, _joined_rows, _trainer, trains=True),
    "packed": Job(QWEN3, packed_documents, _trainer, trains=True),
}
