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

from ..errors import InputError
from ..export.merged import write_merged
from ..export.serving import as_path, write_for_serving
from ..loading.request import resolve_request
from ..loading.source import read_source
from ..log import printable


@torch.no_grad()
def run(options: Namespace) -> None:
    """Write the adapter for vLLM or merged into its base, and print the command that serves the result."""
    output = Path(options.output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{options.output} already exists, and export overwrites nothing. Name a new folder.")
    fp32 = options.dtype == "float32"
    if fp32 and options.to != "merged":
        raise InputError("--dtype is that of a merged checkpoint, so it needs --to merged.")
    loading = {"trust_remote_code": options.trust_remote_code}
    request = resolve_request(options.model, options.adapter, options.weight_format, None, loading)
    saved = request.adapter
    assert saved is not None
    source = read_source(str(request.base), **request.options).for_task(saved.config.task_type)
    if source.scheme and request.weight_format not in ("auto", "bf16", source.scheme.format):
        raise InputError(
            f"{source.name} is already quantized, so --weight-format {request.weight_format} cannot apply."
        )
    shown_as = as_path(options.output)
    with _atomic_folder(output) as folder:
        if options.to == "merged":
            print(write_merged(request, source, saved, folder, fp32))
            # vLLM would otherwise round an fp32 checkpoint to 16 bits.
            arguments = [shown_as, "--dtype", "float32"] if fp32 else [shown_as]
        else:
            arguments = write_for_serving(request, source, saved, folder, shown_as)
    command = ["vllm", "serve", arguments[0], "--host", "127.0.0.1", *arguments[1:]]
    print(printable(f"Wrote {options.output}. To serve it: {shlex.join(command)}"))


@contextmanager
def _atomic_folder(output: Path) -> Iterator[Path]:
    """Yield a folder that becomes `output` if the block succeeds, and is removed if it does not."""
    draft = output.with_name(f".{output.name}.{uuid4().hex[:8]}.partial")
    try:
        draft.mkdir(parents=True)
        yield draft
        draft.replace(output)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{output} was not written: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
