"""`tilewright.nn.sample`: transformers' logits processors and `torch.multinomial`, as one operator."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import UP_TO_FLOAT32, short_name
from tilewright.core.layout import is_contiguous
from tilewright.kernels import sampler
from tilewright.kernels.lang.philox import PhiloxState
from tilewright.operators import philox
from tilewright.operators.checks import described, require_tensors
from tilewright.operators.define import Case, Declaration, Output, Sampler, ScalarLike, TensorLike
from tilewright.operators.tracing import is_traced

_LEAST_FACTOR, _MOST_FACTOR = 1e-37, 1e37  # such a number and its reciprocal are both normal in float32
_UNUSED_STATE = PhiloxState(0, 0, 1)
_CASE_SIZES: dict[str, Any] = {"batch": (32, 3), "length": (1024, 37)}


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    previous_tokens: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Pick the next token of each row, as int64 `[B]`, in two or three launches and without a sort.

    From the same logits and seed it gives the tokens of transformers' logits processors and `torch.multinomial`, and
    leaves the generator in the same state. The penalty applies first, and then the temperature, top-k, top-p and min-p.
    New sizes and new values of the options compile nothing.

    Args:
        logits: `[B, V]`, in bfloat16, float16 or float32. They are read as float32.
        temperature: Divides the logits. 0 takes the argmax, and draws nothing.
        top_k: Keep the k highest logits and any tied with the last. None or 0 keeps all.
        top_p: Drop the least likely tokens while their probabilities sum to at most `1 - top_p`. One always stays.
        min_p: Drop the tokens that are less than `min_p` times as likely as the likeliest.
        repetition_penalty: Divides each previous token's logit, or multiplies it if it is negative.
        previous_tokens: int64 `[B, T]`, which a penalty needs. T may be 0, and tokens may repeat. One of V or more is
            ignored, and a negative one fails a device-side assertion.
        generator: None is the device's default.

    Example:
        ```python
        logits = torch.randn(2, 1000, device=device)
        tokens = tw.nn.sample(logits, temperature=0.7, top_k=50, top_p=0.9)
        assert torch.equal(tw.nn.sample(logits, temperature=0), logits.argmax(-1))
        ```

    Edge cases:
        - Where top-p cuts among equal logits, the higher token ids stay, as after PyTorch's stable sort on a GPU.
        - Sums are taken in another order than PyTorch's, so a token can differ where float32 rounding decides it.
        - A row with NaN or +inf, or with only -inf, fails a device-side assertion. At temperature 0 it gives what
          `torch.argmax` does.
        - A `top_k` near V / 128 or above is much slower, as is a row in which thousands of logits tie with the k-th.
        - Off NVIDIA, and in a graph, `exponential_` first fills a `[B, V]` tensor with the random numbers.
        - Threads may share a generator among calls of `sample`. Python cannot take the generator's own lock, so a
          PyTorch operator that draws from it at the same moment may get the same numbers.
    """
    require_tensors(logits=logits)
    if previous_tokens is not None:
        require_tensors(previous_tokens=previous_tokens)
        if previous_tokens.device != logits.device:
            raise ValueError(f"previous_tokens must be on {logits.device}, not {previous_tokens.device}")
    _check_tensors(logits, previous_tokens)
    temperature = _number("temperature", temperature, _LEAST_FACTOR, _MOST_FACTOR, or_zero=True)
    filters = _count(top_k), 1 - _number("top_p", top_p, 0, 1), _number("min_p", min_p, 0, 1)
    penalty = _number("repetition_penalty", repetition_penalty, _LEAST_FACTOR, _MOST_FACTOR)
    if penalty == 1:
        previous_tokens = None
    elif previous_tokens is None:
        raise ValueError("repetition_penalty needs previous_tokens, which may be [B, 0]")
    if generator is not None:
        _check_generator(generator, logits)

    noise, state = None, philox.reserve(logits, generator) if temperature else _UNUSED_STATE
    if state is None:
        noise = logits.new_empty(logits.shape, dtype=torch.float32).exponential_(generator=generator)
    if logits.requires_grad or is_traced():  # a recorded graph may later be run on logits that require grad
        logits = logits.detach()
    return Sample.call(logits, previous_tokens, noise, temperature, *filters, penalty, *state or _UNUSED_STATE)


def _number(name: str, value: Any, low: float, high: float, or_zero: bool = False) -> float:
    if not isinstance(value, (float, int, Real)):  # the abstract class alone is slow to test
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number = float(value)
    if not (low <= number <= high or (or_zero and number == 0)):
        raise ValueError(f"{name} must be {'0 or ' * or_zero}from {low} to {high}, not {value}")
    return number


def _count(top_k: Any) -> int:
    if top_k is None:
        return 0
    if isinstance(top_k, bool) or not isinstance(top_k, (int, Integral)):
        raise TypeError(f"top_k must be an int or None, not {type(top_k).__name__}")
    if top_k < 0:
        raise ValueError(f"top_k cannot be negative, and is {top_k}")
    return min(int(top_k), sampler.MAX_VOCAB)


def _check_generator(generator: Any, logits: Tensor) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    if generator.device.type != logits.device.type and not logits.is_meta:
        raise ValueError(f"the generator is for {generator.device}, and the logits are on {logits.device}")


def _check_tensors(logits: Any, previous: Any) -> None:
    if logits.dtype not in UP_TO_FLOAT32:
        raise TypeError(f"logits must be bfloat16, float16 or float32, not {short_name(logits.dtype)}")
    shape = logits.shape
    if len(shape) != 2 or not 0 < shape[1] <= sampler.MAX_VOCAB:
        raise ValueError(f"logits must be [B, V] with V from 1 to {sampler.MAX_VOCAB}, not {list(shape)}")
    if previous is not None:
        if previous.dtype != torch.int64:
            raise TypeError(f"previous_tokens must be int64, not {short_name(previous.dtype)}")
        if len(previous.shape) != 2 or previous.shape[0] != shape[0]:
            raise ValueError(f"previous_tokens must be [{shape[0]}, T], not {list(previous.shape)}")


class Sample(Declaration, name="sample"):
    """It is a pure function, since the caller has already drawn the noise or reserved a PhiloxState for it.

    The integers are Scalars so that they stay out of a plan's key.
    """

    logits: TensorLike
    previous_tokens: TensorLike | None
    noise: TensorLike | None
    temperature: float
    top_k: ScalarLike
    tail: float  # 1 - top_p, which transformers takes in float64
    min_p: float
    penalty: float
    seed: ScalarLike
    offset: ScalarLike
    threads: ScalarLike

    public = "tilewright.nn.sample"
    cases = (
        Case("sample", top_k=50, tail=0.1, penalty=1.3, vocab=(128256, 4099), **_CASE_SIZES),
        Case("sample, top-p", tail=0.5, has_noise=True, vocab=(50257, 4104), **_CASE_SIZES),
    )

    def outputs(self) -> Output:
        logits, noise = self.logits, self.noise
        _check_tensors(logits, self.previous_tokens)
        if noise is not None and (noise.dtype != torch.float32 or noise.shape != logits.shape):
            raise ValueError(f"noise must be float32 {list(logits.shape)}, not {described(noise)}")
        return Output(logits.shape[:1], torch.int64)

    def plan(self, p: Planner, out: Spec) -> None:
        if self.noise and not is_contiguous(self.noise):
            raise ValueError("noise must be contiguous")
        options: Any = self.temperature, self.top_k, self.tail, self.min_p, self.penalty
        sampler.launch(p, out, self.logits, self.previous_tokens, self.noise, self._state(), sampler.Options(*options))

    def _state(self) -> PhiloxState:
        return PhiloxState(self.seed, self.offset, self.threads)

    def reference(self) -> Tensor:
        scores = self.logits.float()
        vocab = scores.shape[1]
        if self.previous_tokens is not None:
            seen = scores.new_zeros((len(scores), vocab + 1), dtype=torch.bool)
            seen = seen.scatter(1, self.previous_tokens.clamp(max=vocab), True)[:, :vocab]
            scores = torch.where(seen, torch.where(scores < 0, scores * self.penalty, scores / self.penalty), scores)
        if self.temperature == 0:
            return scores.argmax(1)
        scores = scores / self.temperature
        if 0 < self.top_k < vocab:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.tail > 0:
            ascending, order = scores.sort(dim=1, stable=True)
            removed = ascending.softmax(1).cumsum(1) <= self.tail
            removed[:, -1] = False
            scores = scores.masked_fill(removed.scatter(1, order, removed), -torch.inf)
        probs = scores.softmax(1)
        probs = scores.masked_fill(probs < self.min_p * probs.amax(1, keepdim=True), -torch.inf).softmax(1)
        noise = philox.reference_exponential(scores, self._state()) if self.noise is None else self.noise.float()
        return (probs / noise).argmax(1)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(UP_TO_FLOAT32)
        batch, vocab = draw.size("batch", 8), draw.size("vocab", 2**17 if draw.device != "cpu" else 2**13, least=1)
        logits = draw.view("logits", (batch, vocab), spread=draw.pick("spread", (3, 0.3)))
        penalty = draw.pick("penalty", (1.0, 1.3, 0.5), costly=True)
        previous = None
        if penalty != 1:
            previous = draw.indices("previous_tokens", (batch, draw.size("length")), 0, vocab + 1, narrow=False)
        noise = draw.maybe("noise", batch, vocab, dtype=torch.float32)
        if noise is not None:  # between tokens of the same score and noise, rounding would decide
            noise = ((noise.abs() + 1e-3) * torch.linspace(1.1, 1, vocab).to(noise.device)).contiguous()
        # With a round `tail`, the cumulative probability of tied tokens could equal it, and rounding would decide.
        filters = draw.pick("top_k", (0, 1, 5, 50, 700)), draw.pick("tail", (0.0, 0.1013, 0.7071))
        state = (
            draw.pick("seed", (0, -(2**62) - 7)),
            draw.pick("offset", (0, 2**34 - 4)),
            draw.pick("threads", (256, 768)),
        )
        temperature, min_p = draw.pick("temperature", (0.7, 1.0, 0.0)), draw.pick("min_p", (0.0, 0.05))
        return cls(logits, previous, noise, temperature, *filters, min_p, penalty, *state)
