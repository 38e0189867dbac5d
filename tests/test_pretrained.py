import pytest
import torch
from support import DEVICE, run_ours
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.cli.demo_models import SENTENCES

transformers = pytest.importorskip("transformers")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class PointwiseCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if torch.Tag.pointwise in overload.tags:
            self.names.add(overload.name().removeprefix("aten::"))
        return overload(*args, **(kwargs or {}))


@torch.no_grad()
def test_sentence_embeddings_agree_and_every_pointwise_call_is_ours():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16).to(DEVICE).eval()
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(DEVICE)

    def embed():
        states, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
        return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1), dim=-1).float()

    stock = embed()
    with PointwiseCalls() as called:
        embed()
    result, report = run_ours(embed)
    assert not report.declined and "gelu" in called.names and called.names <= set(report.ran)

    model.float()
    exact = embed()
    assert (result - exact).abs().max() <= 2 * (stock - exact).abs().max()
    assert (torch.cosine_similarity(result, stock) > 0.9999).all()
