"""A model's modules under the names that they have in its family's checkpoints, which are the ones that vLLM takes."""

import re

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

from ..errors import InputError

_PROJECTION = re.compile(r"\*\\?\.(\w+)\\?\.weight")


class CheckpointNames:
    """Undoes what transformers renames on load, as its `save_pretrained` does. No weight file is read."""

    def __init__(self, model: PreTrainedModel) -> None:
        # A prefix change only serves a text model that reads a multimodal checkpoint.
        transforms = [
            transform.reverse_transform()
            for transform in reversed(get_model_conversion_mapping(model, add_legacy=False))
            if not isinstance(transform, PrefixChange)
        ]
        self.renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self.converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def layer(self, path: str) -> str:
        """Return the name of a linear layer or a router."""
        name, converted = rename_source_key(f"{path}.weight", self.renamings, self.converters, reverse=True)
        if converted:
            raise InputError(f"transformers rearranges {path} on load, so vLLM has no such layer. Use --to merged.")
        return name.removesuffix(".weight")

    def experts(self, path: str) -> str:
        """Return the name of a layer's experts."""
        return rename_source_key(f"{path}.0.weight", self.renamings, [], reverse=True)[0].removesuffix(".0.weight")

    def projections(self, path: str, parameter: str) -> list[str]:
        """Return the names of one expert's parts of a stacked parameter: gate and up, or down alone."""
        for converter in self.converters:
            if converter.rename_source_key(f"{path}.{parameter}")[1]:
                matches = [_PROJECTION.search(pattern) for pattern in converter.target_patterns]
                if all(matches):
                    return [match[1] for match in matches if match]
        # The checkpoint stacks them too. These are vLLM's default names.
        return ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
