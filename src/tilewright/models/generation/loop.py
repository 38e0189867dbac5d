"""Greedy and sampled decoding, in the place of transformers' `_sample`.

The next step is launched before the host has seen the last token, so the GPU never waits. If the sequences have ended,
that step is dropped. Only the forward runs ahead: no token is chosen from it, so no random number is drawn in vain.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, PrefixConstrainedLogitsProcessor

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
        users_choose, users_stream = _has_users_code([*processors, *criteria]), _has_users_code([streamer])
        is_passed_in = getattr(cache_in(model_kwargs), "_is_user_defined", False)
        keeps_cache = config.return_dict_in_generate or is_passed_in or users_stream
        decoder = Decoder(model, model_kwargs, stopper.max_length, keeps_cache)
        try:
            while True:
                tokens = stopper.padded(chooser(input_ids, logits))
                input_ids = torch.cat([input_ids, tokens[:, None]], 1)
                stopper.start(input_ids, tokens, chooser.scores)
                length = input_ids.size(1)
                may_go_on = length < stopper.max_length and not (users_choose and decoder.is_stale(length))
                if is_ahead := may_go_on and decoder.may_run_ahead():
                    logits = decoder.logits_after(input_ids)
                tokens, has_ended = stopper.finish(input_ids)
                if streamer is not None:
                    streamer.put(tokens)
                if has_ended:
                    break
                if (users_stream and decoder.is_stale(length)) or not is_ahead:
                    logits = decoder.logits_after(input_ids)
                decoder.accept()
        finally:
            decoder.close()

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids, decoder.reason
    cache = {"cache" if "cache" in model_kwargs else "past_key_values": cache_in(decoder.model_kwargs)}
    return GenerateDecoderOnlyOutput(input_ids, chooser.scores, chooser.logits, **cache), decoder.reason


def _has_users_code(callees: list[Any]) -> bool:
    """Such code may change the model between two steps."""
    classes = [type(x) for x in callees if x is not None]
    return any(
        [cls is PrefixConstrainedLogitsProcessor or not cls.__module__.startswith("transformers.") for cls in classes]
    )
