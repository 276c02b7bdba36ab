"""What can be learnt of a checkpoint before its weights load."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from ..messages import InputError
from .schemes import Scheme, read_scheme

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


@dataclass(frozen=True)
class Source:
    """`config` is without its quantisation settings, which are in `quantisation`. `options` are those it left."""

    name: str
    config: Any
    quantisation: dict[str, Any] | None
    options: dict[str, Any]

    @property
    def scheme(self) -> Scheme | None:
        return read_scheme(self.quantisation) if self.quantisation else None

    def format(self, wanted: str) -> str:
        """`wanted`, or for auto the checkpoint's own."""
        return wanted if wanted != "auto" else self.scheme.format if self.scheme else "bf16"

    @property
    def architecture(self) -> Any:
        named = getattr(transformers, (self.config.architectures or [""])[0], None)
        return named if named is not None and named.can_generate() else AutoModelForCausalLM

    def skeleton(self) -> Any:
        """The model on the meta device."""
        config = copy.deepcopy(self.config)
        config.dtype = config.dtype or (torch.bfloat16 if self.quantisation else None)
        with torch.device("meta"):
            if self.architecture is not AutoModelForCausalLM:
                return self.architecture._from_config(config)
            return AutoModelForCausalLM.from_config(config, trust_remote_code=self.options.get("trust_remote_code"))


def read_source(name: str, **options: Any) -> Source:
    """`options` are `from_pretrained`'s."""
    hub = {key: options.pop(key) for key in HUB_OPTIONS if options.get(key) is not None}
    passed: dict[str, Any] = {
        key: options.pop(key) for key in ("dtype", "torch_dtype", "quantization_config") if key in options
    }
    trusted, config = options.pop("trust_remote_code", False), copy.deepcopy(options.pop("config", None) or name)
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise InputError(f"The model folder {name} does not exist.")
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise InputError(f"{name} holds an adapter. Name its base model, and give this folder as `adapter`.")
    if isinstance(config, str | Path):
        try:
            config, options = AutoConfig.from_pretrained(
                config, return_unused_kwargs=True, trust_remote_code=trusted, **hub, **options
            )
        except (OSError, ValueError) as error:
            raise InputError(f"The config of the model {name} cannot be read: {error}") from error
    options = {key: value for key, value in options.items() if key != "name_or_path" and not key.startswith("_")}
    found = [vars(owner).pop("quantization_config", None) for owner in (config, config.get_text_config())]
    quantisation = next((each if isinstance(each, dict) else each.to_dict() for each in found if each), None)
    missing_is_none = {f"_raise_exceptions_for_{case}": False for case in ("missing_entries", "connection_errors")}
    # Older ModelOpt checkpoints say it in a file of their own.
    if quantisation is None and (path := cached_file(name, "hf_quant_config.json", **hub, **missing_is_none)):
        quantisation = json.loads(Path(path).read_bytes())
    return Source(name, config, quantisation, {**options, **hub, **passed, "trust_remote_code": trusted})
