"""A fused training step's logits, and eager attention's weights, are computed on first use."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from support.families import assert_close, layers_that_ran, twins
from support.moe_models import tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.models.patch.lazy import lazy

pytest.importorskip("transformers")


class Doubling(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: 2 * x), staticmethod(lambda ctx, grad: 2 * grad)


def write_through_a_slice(x):
    x[:, 1:].div_(2)
    x[:, :2] *= 3
    return x


def write_under_a_view(x):
    view = x[:].view(x.size(0), -1, x.size(-1))
    x /= 2
    return view


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "use",
    [
        *(lambda x: x.logsumexp(-1), lambda x: x.float()[:, :-1] / 3, Doubling.apply, lambda x: x.mul_(2)[0, 1]),
        *(write_through_a_slice, write_under_a_view),
    ],
)
def test_the_logits_have_their_values_and_their_gradient(use):
    def run(model):
        output = model(tokens(), labels=tokens(), num_items_in_batch=torch.tensor(7))
        loss = output.loss + use(output.logits).sin().mean()
        return loss, gradients(model, loss)

    assert_close(*map(run, twins()))
    assert "cross_entropy" in layers_that_ran()


def test_the_logits_are_those_from_before_the_optimizers_step():
    def run(model):
        output, other = [model(tokens(), labels=tokens()) for _ in range(2)]
        output.loss.backward()
        torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()
        logits = (output.logits + other.logits).detach()
        return logits.tolist(), logits.cpu().numpy(), pickle.loads(pickle.dumps(logits)), copy.deepcopy(logits)

    assert_close(*map(run, twins()))


def test_what_lazy_logits_cannot_do_raises():
    model = twins()[0]
    logits = model(tokens(), labels=tokens()).logits
    with pytest.raises(RuntimeError, match="fuse_loss=False"):
        logits.retain_grad()
    with torch.no_grad():
        model.lm_head.weight.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        logits.argmax()
    assert tw.patch(model, fuse_loss=False).left[""] == "fuse_loss is off"
    assert type(model(tokens(), labels=tokens()).logits) is torch.Tensor


class Language(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.embed, self.out, self.between = nn.Embedding(64, 8), nn.Linear(8, 64), between

    def forward(self, ids):
        logits = self.between(self.out(self.embed(ids)))[:, :-1, :].contiguous()
        return F.cross_entropy(
            logits.view(-1, logits.size(-1)), ids[:, 1:].flatten(), ignore_index=9, label_smoothing=0.1
        )


@pytest.mark.parametrize(
    ("between", "is_fused"),
    [
        (lambda x: 3 * torch.tanh(x / 4).float() / 2, True),
        (lambda x: x * 0.5, True),
        (lambda x: x[..., :63], False),
        (lambda x: -2 * x, False),
        (write_through_a_slice, False),
        (write_under_a_view, False),
        (lambda x: x.tanh().tanh(), False),
        (lambda x: x.index_fill_(-1, torch.tensor([1], device=DEVICE), -9), False),
    ],
)
def test_a_plain_models_loss_is_fused_through_a_scale_and_a_cap(between, is_fused):
    stock = Language(between).to(DEVICE)
    model = copy.deepcopy(stock)
    tw.patch(model)
    assert_close(*[(loss := each(tokens()), gradients(each, loss)) for each in (model, stock)])
    assert tw.report().modules[""].fused == is_fused == ("cross_entropy" in layers_that_ran())


class Checkpointing(Language):
    def forward(self, ids):
        return checkpoint(lambda x: F.cross_entropy(self.out(x), ids[0]), self.embed(ids[0]), use_reentrant=False)


def test_a_checkpointed_head_is_not_lazy():
    stock = Checkpointing(None).to(DEVICE)
    model = copy.deepcopy(stock)
    assert tw.patch(model).changed
    assert_close(*[gradients(each, each(tokens())) for each in (model, stock)])


def test_eager_attentions_weights_have_their_values_and_their_gradient():
    def run(model):
        x, attention = model.model.embed_tokens(tokens()), model.model.layers[0].self_attn
        angles = model.model.rotary_emb(x, torch.arange(x.size(1), device=DEVICE)[None])
        result, weights = attention(x, position_embeddings=angles, attention_mask=None)
        grads = torch.autograd.grad(result.mean() + weights.square().sum(), list(attention.parameters()))
        return torch.from_dlpack(weights.detach()), grads

    assert_close(*map(run, twins("gpt_oss")))
    assert "attention" in layers_that_ran()


@pytest.mark.parametrize("by_hook", [False, True])
def test_the_loss_has_a_gradient_for_attention_weights_that_are_asked_for(by_hook):
    def run(model):
        seen = []
        if by_hook:
            model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: seen.append(output[1]))
        model.config.output_attentions = not by_hook
        output = model(tokens())
        return torch.autograd.grad(output.logits.square().sum(), (seen or output.attentions)[0])

    assert_close(*map(run, twins("gpt_oss")))
    assert "its weights were asked for" in str(tw.report())


@pytest.mark.parametrize("read", [lambda x: torch.from_numpy(x.numpy(force=True)), torch.from_dlpack])
def test_a_lazy_tensors_memory_can_be_read(read):
    x = torch.arange(3.0, device=DEVICE)
    assert read(lazy(torch.neg, [x], x.shape, x.dtype)).tolist() == [0, -1, -2]
