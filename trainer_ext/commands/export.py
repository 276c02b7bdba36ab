"""`trainer-ext export`"""

import shlex
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import SafetensorError

from ..export.adapted import attach_for_export
from ..export.merged import write_merged
from ..export.vllm import write_for_vllm
from ..loading.adapters import read_adapter
from ..loading.source import read_source
from ..messages import InputError


@torch.no_grad()
def run(options: Namespace) -> None:
    output = Path(options.output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{options.output} already exists, and export overwrites nothing. Name a new folder.")
    saved = read_adapter(options.adapter)
    if not (name := options.model or saved.config.base_model_name_or_path):
        raise InputError(f"{options.adapter} does not name its base model. Give it as --model.")
    source = read_source(name, revision=None if options.model else saved.config.revision)
    with _whole_or_nothing(output) as folder:
        if options.to == "merged":
            write_merged(source, saved, folder)
            use = [options.output]
        else:
            attach_for_export(model := source.skeleton(), saved)
            rank = write_for_vllm(model, saved.config, name, folder)
            limit = next((size for size in (8, 16, 32, 64, 128, 256, 320, 512) if size >= rank), rank)
            use = [name, "--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", f"adapter={options.output}"]
    print(f"Wrote {options.output}. To serve it: vllm serve {shlex.join(use)}")


@contextmanager
def _whole_or_nothing(output: Path) -> Iterator[Path]:
    draft = output.with_name(f".{output.name}.{uuid4().hex[:8]}.partial")
    try:
        draft.mkdir(parents=True)
        yield draft
        draft.replace(output)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{output} was not written: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
