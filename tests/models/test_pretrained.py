import wave
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support import DEVICE, ON_GPU, ours, run_ours
from support.families import generated_logits, layers_that_ran
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.cli.demo_models import SENTENCES

transformers = pytest.importorskip("transformers")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(kind, name, dtype):
    try:
        return transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name, dtype=dtype).to(DEVICE)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


class PointwiseCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if torch.Tag.pointwise in overload.tags:
            self.names.add(overload.name().removeprefix("aten::"))
        return overload(*args, **(kwargs or {}))


@torch.no_grad()
def test_sentence_embeddings_agree_and_every_pointwise_call_is_ours(slow):
    tokenizer, model = download(transformers.AutoModel, MODEL, torch.bfloat16)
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


def test_a_patched_language_model_says_what_stock_says(request):
    count = 4 if ON_GPU or request.config.getoption("--every-sample") else 1
    tokenizer, model = download(transformers.AutoModelForCausalLM, CHAT_MODEL, torch.float32)
    inputs = tokenizer("The capital of France is", return_tensors="pt").to(DEVICE)
    expected = generated_logits(model, count, **inputs)

    assert set(tw.patch(model).left) == {"model.embed_tokens", "model.rotary_emb"}
    with ours() if ON_GPU else nullcontext():  # the interpreter would take minutes over the products
        actual = generated_logits(model, count, **inputs)
    assert {"rms_norm", "rope", "attention"} <= layers_that_ran()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    assert tokenizer.decode(actual[0].argmax(-1)).startswith(" Paris")


def _text(name):
    return transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")


def _portrait(name):
    """The photograph that comes with matplotlib."""
    from matplotlib import cbook, image

    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)[None] / 127.5 - 1
    return {"pixel_values": torch.nn.functional.interpolate(pixels, (224, 224), mode="area")}


def _speech(name):
    if not SPEECH.exists():
        pytest.skip(f"{SPEECH} comes with alsa-utils")
    with wave.open(str(SPEECH)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = processor(samples[::3].numpy(), sampling_rate=16000, return_tensors="pt")  # from 48 kHz
    return {**inputs, "decoder_input_ids": processor.tokenizer(" Front center", return_tensors="pt").input_ids}


SPEECH = Path("/usr/share/sounds/alsa/Front_Center.wav")


@pytest.mark.parametrize(
    ("name", "kind", "inputs_for"),
    [
        (MODEL, "AutoModel", _text),
        ("openai-community/gpt2", "AutoModelForCausalLM", _text),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", _portrait),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _speech),
    ],
)
@torch.no_grad()
def test_a_patched_pretrained_model_agrees_on_a_real_input(name, kind, inputs_for, request):
    if name != MODEL:
        request.getfixturevalue("slow")
    try:
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).to(DEVICE)
        inputs = {key: x.to(DEVICE) for key, x in inputs_for(name).items()}
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    expected = model(**inputs)[0]
    tw.patch(model)
    torch.testing.assert_close(model(**inputs)[0], expected, rtol=1e-4, atol=1e-3)
    assert {"attention", "activate", "layer_norm"} <= {name.removeprefix("add_") for name in layers_that_ran()}
