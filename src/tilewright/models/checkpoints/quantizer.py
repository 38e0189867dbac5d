"""Our quantizer, through which `from_pretrained` and `save_pretrained` reach the packed weights.

transformers loads and saves all other tensors as it always does. Its own quantizers stay registered as they are.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion
from transformers.modeling_utils import load_state_dict, remove_tied_weights_from_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright.models.checkpoints import transfer
from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.models.checkpoints.methods import packed_modules
from tilewright.models.checkpoints.packed_experts import PackedExperts
from tilewright.models.checkpoints.plans import plan_packing, plan_reading
from tilewright.models.checkpoints.schemes import Settings
from tilewright.models.checkpoints.survey import Survey

METHOD = "tilewright"
_HIDDEN = "tilewright_reads_this"


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """It saves as the checkpoint's own `quantization_config`."""

    def __init__(self, settings: Settings, quantize: str | None, **unused: Any) -> None:
        self.quant_method, self.settings, self.quantize = METHOD, settings, quantize

    def to_dict(self) -> Settings:
        return copy.deepcopy(self.settings)


class _Hiding(WeightRenaming):
    """Gives the tensors that we read a name that transformers ignores."""

    def __init__(self, keys: Collection[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self.keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _HIDDEN if source_key in self.keys else source_key, None


def _tensors_in(file: str) -> dict[str, Tensor]:
    try:
        return load_state_dict(file)
    except SafetensorError as error:
        raise OSError(f"{file} is cut short or damaged: {error}") from error


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = True
    is_qat_trainable = True  # or Trainer refuses to train the plain weights without adapters
    is_compileable = True
    quantization_config: Any
    _given_state: dict[str, Tensor] | None = None  # to `save_pretrained`

    def __init__(self, quantization_config: PackedConfig, **unused: Any) -> None:
        # transformers sees only plain tensors. Told that they are quantised, it would leave some in the file's dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self._loading: tuple[Any, list[str]] | None = None

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """transformers calls it again with what it makes of "auto"."""
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if (offloaded := places & {"disk", "meta"}) or (len(places) > 1 and (offloaded := places & {"cpu"})):
            raise ValueError(
                f"packed weights cannot be offloaded, and the device_map puts some on {min(offloaded)!r}. "
                "Give one device, or GPUs that have room for the model"
            )

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **unused: Any) -> None:
        self._loading = model, checkpoint_files

    def update_weight_conversions(self, weight_conversions: list[Any], *unused: Any) -> list[Any]:
        """This is the first call that knows both the files and how their names map to the model's."""
        if self._loading is None:
            return weight_conversions
        (model, files), self._loading, config = self._loading, None, self.quantization_config
        tensors = {key: x for file in files for key, x in _tensors_in(file).items()}
        survey, dtype = Survey(model, tensors, weight_conversions), model.config.dtype
        if config.quantize:
            self._plan = plan_packing(model, survey, config.quantize, dtype)
        else:
            self._plan = plan_reading(model, survey, config.settings, dtype)
        config.settings = self._plan.settings
        self._shapes = {name: x.shape for name, x in model.state_dict().items()}
        self._conv1d = {name for name, x in model.named_modules() if isinstance(x, Conv1D)}
        transfer.reserve(model, self._plan)
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), transfer.ROOM}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _HIDDEN}
        stored = [x for source in self._plan.sources() for x in source.stored.values()]
        return [
            _Hiding({x.key(part) for x in stored for part in x.tensors} | survey.unused.keys()),
            *weight_conversions,
        ]

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        self._check_shapes(model)
        with torch.no_grad(), torch.device("cpu"):  # the file's tensors are there, whatever the default device
            transfer.Reader(model, self._plan, model.config.dtype).fill()
        if empty := next((name for name, x in model.named_parameters() if x.is_meta), None):
            raise ValueError(f"{empty} got no value from the checkpoint, and is still on the meta device")
        # Packed weights are saved under the checkpoint's names, which transformers must not convert a second time.
        self._conversions, model._weight_conversions = model._weight_conversions, []
        return model

    def _check_shapes(self, model: Any) -> None:
        """transformers leaves that to the quantizer."""
        shapes, self._shapes = self._shapes, {}
        for name, x in model.state_dict().items():
            if x.shape != shapes.get(name, x.shape):
                raise ValueError(
                    f"the checkpoint's {name} is {list(x.shape)}, and the model needs {list(shapes[name])}"
                )

    @contextmanager
    def saving(self, state_dict: dict[str, Tensor] | None) -> Iterator[None]:
        self._given_state = state_dict
        try:
            yield
        finally:
            self._given_state = None

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return self._given_state, {}
        if self._plan.caveat:
            warnings.warn(f"Read this checkpoint with tilewright.load: {self._plan.caveat}", stacklevel=2)
        state = model.state_dict() if self._given_state is None else self._given_state
        packed = transfer.written(model, self._plan, state)
        held = {f"{name}.{each}" for name, module in packed_modules(model).items() for each in module.held_names()}
        plain = {name: x for name, x in state.items() if name not in held}
        model._weight_conversions = self._conversions
        try:
            return revert_weight_conversion(model, remove_tied_weights_from_state_dict(plain, model)) | packed, {}
        finally:
            model._weight_conversions = []

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving turns the config's into a string
        for name in [name for name, x in model.named_modules() if isinstance(x, PackedLinear | PackedExperts)]:
            is_conv1d = name.removesuffix(".base_layer") in self._conv1d
            transfer.replace(model, name, transfer.unpacked(model.get_submodule(name), dtype, is_conv1d))
        model._weight_conversions = self._conversions
        return model
