"""Attention over a paged cache, against plain attention over each whole sequence."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE

import tilewright as tw
from tilewright.core import cdiv
from tilewright.operators.paged_attention import PagedAttention
from tilewright.operators.plain_attention import plain_attention


class Server:
    """Feeds sequences to the operator a few tokens at a time. Whatever it has not written is NaN."""

    def __init__(self, lengths, page_size, window=None, dtype=torch.float32, depth=16, **options):
        def new(heads):
            return [torch.randn(1, heads, length, depth).to(DEVICE, dtype) for length in lengths]

        self.q, self.k, self.v, self.window = new(4), new(2), new(2), window
        self.sinks, self.softcap = options.get("sinks"), options.get("softcap")
        each = cdiv(window or max(lengths), page_size)
        pages = torch.full((len(lengths) * each, 2, page_size, 2, depth), torch.nan, dtype=dtype, device=DEVICE)
        self.cache, self.table = [pages.transpose(0, 1)], torch.randperm(len(pages)).to(DEVICE)
        self.starts, self.done = torch.arange(len(lengths), device=DEVICE) * each, [0] * len(lengths)
        self.results = [[] for _ in lengths]

    def step(self, *counts, padding=3):
        decodes = set(counts) == {1}
        q, k, v = [
            F.pad(torch.cat([x[:, :, at : at + n] for x, at, n in zip(xs, self.done, counts)], 2), (0, 0, 0, padding))
            for xs in (self.q, self.k, self.v)
        ]
        self.done = [at + n for at, n in zip(self.done, counts)]
        lengths, starts = torch.tensor(self.done + [0] * padding, device=DEVICE), F.pad(self.starts, (0, padding))
        cu_seqlens = None if decodes else torch.tensor([0, *counts] + [0] * padding, device=DEVICE).cumsum(0)
        options = self.sinks, self.window, None, self.softcap
        out = PagedAttention.call(q, k, v, self.cache, self.table, starts, lengths, cu_seqlens, *options)
        *parts, padded = out.split([*counts, padding], 2)
        assert not padded.any()
        for results, part in zip(self.results, parts):
            results.append(part)

    def check(self, tolerance=1e-4):
        for q, k, v, results in zip(self.q, self.k, self.v, self.results):
            options = None, self.sinks, 0, self.window, None, self.softcap
            expected = plain_attention(q.double(), k.double(), v.double(), *options)[0]
            torch.testing.assert_close(torch.cat(results, 2).double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("page_size", "window"), [(64, None), (12, None), (64, 64), (12, 29), (4, 1)])
@pytest.mark.share(2)
def test_chunks_mixed_with_decoding(page_size, window):
    server = Server([142, 5, 40], page_size, window, torch.float16)
    for counts in [(70, 2, 0), (70, 1, 38), (1, 1, 1), (1, 1, 1)]:
        server.step(*counts)
    server.check(4e-3)
    assert tw.report().ran["tilewright::paged_attention"] == 4


@pytest.mark.parametrize("depth", [40, 192])
def test_sinks_a_cap_and_odd_heads(depth):
    server = Server([21, 3], 8, 10, depth=depth, sinks=torch.randn(4, device=DEVICE), softcap=1.5)
    for counts in [(7, 2), (13, 0), (1, 1)]:
        server.step(*counts)
    server.check()


@pytest.mark.parametrize("window", [None, 70])
def test_batch_invariance_holds_however_a_sequence_is_cut(window, request):
    if window is None:
        request.getfixturevalue("slow")
    results = []
    for steps in [[(132, 9)], [(37, 1), (93, 6), (1, 1), (1, 1)]]:
        torch.manual_seed(0)
        server = Server([132, 9], 64, window, torch.bfloat16, depth=64)
        with tw.enabled(include=[], batch_invariant=True, device=DEVICE):
            for counts in steps:
                server.step(*counts, padding=len(steps))
        results.append(torch.cat([part for parts in server.results for part in parts], 2))
    assert torch.equal(*results)


def test_a_bad_table_stays_inside_the_cache():
    memory = torch.zeros(3, 2, 2, 4, 1, 16, device=DEVICE)
    new = [torch.ones(1, 1, 3, 16, device=DEVICE)] * 3
    table, starts, lengths = torch.tensor([[-1, 2, 0], [0, 1, 7], [2, 1, 30]], device=DEVICE)
    out = PagedAttention.call(*new, [memory[1]], table, starts, lengths, *[None] * 5)
    assert out.isfinite().all() and not memory[::2].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"cache": call["cache"] * 2}, "pages of K and of V"),
        (lambda call: {"cache": [call["cache"][0].half()]}, "k's dtype and heads"),
        (lambda call: {"lengths": call["lengths"][:1]}, "each of 2 requests"),
        (lambda call: {"table": call["table"].float()}, "int32 or int64"),
        (lambda call: {"q": call["q"][:, :, :1]}, "the same tokens"),
        (lambda call: {"window": 0}, "window must be"),
    ],
)
def test_bad_arguments(change, message):
    call = {name: torch.zeros(1, 1, 2, 16, device=DEVICE) for name in "qkv"}
    call["cache"] = [torch.zeros(2, 1, 4, 1, 16, device=DEVICE)]
    call |= dict.fromkeys(["table", "table_starts", "lengths"], torch.zeros(2, dtype=torch.int32, device=DEVICE))
    call |= dict.fromkeys(["cu_seqlens", "sinks", "window", "scale", "softcap"])
    with pytest.raises(ValueError, match=message):
        PagedAttention.call(*(call | change(call)).values())
