"""One process's first `generate`, run as `python -m`. It prints the time and the logits as JSON.

Nothing that Tilewright needs is imported before the clock starts, so its imports count.
"""

from __future__ import annotations

import json
import sys
import time
from typing import Any

import tilewright
from tilewright.bench.model_subjects import LLAMA, NEW_TOKENS, PROMPT_TOKENS, generate, random_tokens
from tilewright.tuning.timing import synchronize


def model_and_prompt(device: str, tiny: bool) -> tuple[Any, Any]:
    """Both are seeded, so they are the same in every process."""
    model = LLAMA.build(device, tiny).eval()
    return model, random_tokens(model, 1, 4 if tiny else PROMPT_TOKENS)


def main(device: str, tiny: bool, mode: str | None) -> None:
    """With no `mode`, the model is stock."""
    model, prompt = model_and_prompt(device, tiny)
    synchronize()
    start = time.perf_counter()
    if mode:
        tilewright.enable(mode, device=device)  # type: ignore[arg-type]
        tilewright.patch(model)
    result = generate(model, prompt, 2 if tiny else NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
    synchronize()
    seconds = time.perf_counter() - start
    print(json.dumps({"us": seconds * 1e6, "logits": result.logits[0][0, :4096].tolist()}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
