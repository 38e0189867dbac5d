"""The groups that time whole transformers models."""

from __future__ import annotations

import gc
from collections.abc import Iterator

from tilewright.bench import model_decode, model_startup, model_training, runner
from tilewright.bench.model_trials import Bench
from tilewright.bench.runner import FailedRow, Row

GROUPS = {
    "models-training": model_training.step_trials,
    "models-convergence": model_training.convergence_trials,
    "models-resnet": model_training.resnet_trials,
    "models-startup": model_startup.trials,
    "models-decode": model_decode.trials,
}
PEERS = model_training.PEERS


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for name, trial in GROUPS[bench.group](bench):
        gc.collect()  # an earlier model may still be held by a cycle, and would count in a peak
        yield runner.attempt(bench.group, name, trial)
