"""Greedy and sampled decoding, in the place of transformers' `_sample`.

The next step is launched before the host has seen the last token, so the GPU never waits. If the sequences have ended,
that step is dropped. Only the forward runs ahead: no token is chosen from it, so no random number is drawn in vain.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from tilewright.models.generation.choosing import Chooser
from tilewright.models.generation.decoder import Decoder, cache_in
from tilewright.models.generation.stopping import Stopper


def decode(
    model: Any,
    input_ids: Tensor,
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    streamer: Any,
    model_kwargs: dict[str, Any],
) -> tuple[Any, str | None]:
    """Returns what `generate` does, and why some step was not replayed, if so."""
    with torch.cuda.device(input_ids.device) if input_ids.is_cuda else nullcontext():
        stopper = Stopper(criteria, config._pad_token_tensor, input_ids)
        outputs = model._prefill(input_ids, config, model_kwargs, is_first_iteration=True)
        model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs)
        logits = outputs.logits[:, -1].clone()  # the prompt's other logits may be large
        del outputs

        chooser = Chooser(processors, config, logits.size(1))
        keeps_cache = config.return_dict_in_generate or getattr(cache_in(model_kwargs), "_is_user_defined", False)
        decoder = Decoder(model, model_kwargs, stopper.max_length, keeps_cache)
        runs_users_code = not all([type(x).__module__.startswith("transformers.") for x in (*processors, *criteria)])
        try:
            while True:
                tokens = stopper.padded(chooser(input_ids, logits))
                input_ids = torch.cat([input_ids, tokens[:, None]], 1)
                stopper.start(input_ids, tokens, chooser.scores)
                if runs_users_code:
                    decoder.check_model()
                length = input_ids.size(1)
                if is_ahead := length < stopper.max_length and decoder.may_run_ahead(length):
                    logits = decoder.logits_after(input_ids)
                tokens, has_ended = stopper.finish(input_ids)
                if streamer is not None:
                    streamer.put(tokens)
                if has_ended:
                    if is_ahead:
                        decoder.take_back()
                    break
                if not is_ahead:
                    logits = decoder.logits_after(input_ids)
        finally:
            decoder.close()

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids, decoder.reason
    cache = {"cache" if "cache" in model_kwargs else "past_key_values": cache_in(decoder.model_kwargs)}
    return GenerateDecoderOnlyOutput(input_ids, chooser.scores, chooser.logits, **cache), decoder.reason
