"""`tilewright.load`: `from_pretrained` with the weights left packed and the model patched."""

from __future__ import annotations

import copy
import json
from os import PathLike
from pathlib import Path
from typing import Any

from tilewright.models.checkpoints.schemes import FORMATS, codecs_of
from tilewright.models.checkpoints.stored import stem_and_part
from tilewright.models.patch import patch

_LOCATING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_UNSUPPORTED = ("state_dict", "gguf_file", "tp_plan", "tp_size", "device_mesh", "distributed_config")
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")


def load(
    name_or_path: str | PathLike[str], *, quantize: str | None = None, model_class: Any = None, **options: Any
) -> Any:
    """Load a transformers model with its quantised weights frozen and still packed, and patch it.

    It needs no quantisation package and fetches no kernels. A plain checkpoint is loaded and patched, and a PEFT
    adapter is loaded on its base. An unsupported scheme is refused before its weights are downloaded.

    Args:
        name_or_path: A name on the Hub, or a folder.
        quantize: `"fp8"`, `"int4"`, `"nf4"` or `"mxfp4"` rounds a plain checkpoint's linear layers and experts to
            that format as they are read. Embeddings, the head, routers and what the model keeps in float32 stay
            plain, and a warning names any other layer that is left. In gpt-oss, `"mxfp4"` packs only the experts.
        model_class: A class such as `AutoModelForSequenceClassification`. A head that the checkpoint lacks starts
            random, and is not packed. None is the class that saved the checkpoint, so vision-language models load too.
        **options: Those of `from_pretrained`, such as `dtype` and `device_map`.

    The loaded model:
        - `model.to(dtype)` leaves packed tensors as they are. `half()` and `float()` raise, as for any quantised model.
        - A packed layer's `weight` can be read, and a write to it raises. `model.dequantize()` unpacks them all.
        - `state_dict()` has Tilewright's own layout, which other libraries do not read. `load_state_dict` takes a
          packed layer's tensors all together, in the model's dtypes and shapes, and refuses any others by name.
        - While it is patched, `save_pretrained(state_dict=...)` saves what it is given, and `num_parameters()` counts
          packed weights as if unpacked. After `undo()` or unpickling, transformers ignores that argument and counts
          stored elements.
        - Adapters cannot go on packed experts. PEFT finds no parameter for them, and warns or raises.
    """
    if quantize is not None and quantize not in FORMATS:
        raise ValueError(f"quantize must be one of {', '.join(map(repr, FORMATS))}, not {quantize!r}")
    if options.pop("quantization_config", None) is not None:
        raise TypeError("tilewright.load takes no quantization_config. It reads the checkpoint's, or takes quantize=")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be a model class of transformers, or an auto class, not {model_class!r}")
    wants_info = options.pop("output_loading_info", False)
    config, options = _config_and_rest(name_or_path, {"use_kernels": False} | options)
    settings = _take_settings(config)
    if is_packed := settings is not None or quantize is not None:
        config.quantization_config = _our_settings(settings, quantize, options)
    loader = model_class or _class_of(config, options.get("trust_remote_code"))
    model, info = loader.from_pretrained(name_or_path, config=config, output_loading_info=True, **options)
    _check_keys(name_or_path, info, is_packed, _head_of(model) if model_class else set())
    patch(model)
    return (model, info) if wants_info else model


def _config_and_rest(name_or_path: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """As in `from_pretrained`, an option that names a field of the config replaces it."""
    from transformers import AutoConfig, PreTrainedConfig  # transformers is optional

    if isinstance(given := options.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(given), options
    locating = locating_options(options)
    dtypes = {name: options.pop(name) for name in ("dtype", "torch_dtype") if name in options}
    source = given or _base_of(name_or_path, locating)
    config, rest = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options)
    rest.pop("name_or_path", None)
    return config, rest | locating | dtypes | {name: options[name] for name in options.keys() & {"trust_remote_code"}}


def locating_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those options of `from_pretrained` that say where a checkpoint's files are."""
    return {name: options[name] for name in _LOCATING if name in options}


def _base_of(name_or_path: Any, locating: dict[str, Any]) -> Any:
    """A PEFT adapter has no config of its own, and names the checkpoint that it goes on."""
    from transformers.utils import CONFIG_NAME, find_adapter_config_file

    if Path(name_or_path, CONFIG_NAME).exists() or not (file := find_adapter_config_file(name_or_path, **locating)):
        return name_or_path
    return json.loads(Path(file).read_text(encoding="utf-8"))["base_model_name_or_path"]


def _take_settings(config: Any) -> dict[str, Any] | None:
    """Removes the `quantization_config`, which a vision-language model may keep in its text config."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    settings = found[0] or found[1]
    return settings.to_dict() if hasattr(settings, "to_dict") else settings or None


def _our_settings(settings: dict[str, Any] | None, quantize: str | None, options: dict[str, Any]) -> dict[str, Any]:
    from tilewright.models.checkpoints.quantizer import METHOD

    if name := next((name for name in _UNSUPPORTED if options.get(name) is not None), None):
        raise ValueError(f"tilewright.load does not support {name} with packed weights")
    if settings is not None:
        codecs_of(settings)  # an unknown one is refused before any weight is downloaded
        if quantize:
            raise ValueError(f"quantize= needs plain weights, and these are {settings.get('quant_method')} already")
    return {"quant_method": METHOD, "settings": settings or {}, "quantize": quantize}


def _class_of(config: Any, trust_remote_code: bool | None) -> Any:
    """The class that saved the checkpoint, or else the first kind of model that its config has."""
    import transformers

    remote = [name for name in _AUTO_CLASSES if name in getattr(config, "auto_map", ())]
    if remote and trust_remote_code:
        return getattr(transformers, remote[0])
    saved_by = getattr(transformers, (config.architectures or [""])[0], None)
    if getattr(saved_by, "config_class", None) is type(config):
        return saved_by
    local = [name for name in _AUTO_CLASSES if type(config) in getattr(transformers, name)._model_mapping]
    return getattr(transformers, [*local, *remote, "AutoModel"][0])


def _head_of(model: Any) -> set[str]:
    """The names of the tensors outside its base model."""
    prefix = "" if model.base_model is model else model.base_model_prefix + "."
    return {name for name in model.state_dict() if not name.startswith(prefix)}


def _check_keys(name_or_path: Any, info: dict[str, Any], is_packed: bool, may_be_new: set[str]) -> None:
    """transformers would only log these, and leave weights random or unscaled."""
    if is_packed and (missing := sorted(set(info["missing_keys"]) - may_be_new)):
        raise ValueError(f"{name_or_path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    parts = {key: stem_and_part(key) for key in info["unexpected_keys"]}
    if not is_packed and (packed := sorted(k for k, (stem, part) in parts.items() if part and stem.endswith("weight"))):
        raise ValueError(f"{name_or_path} has packed tensors, such as {packed[0]}, but no quantization_config")
