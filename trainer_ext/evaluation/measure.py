"""Load a gate's model as it was trained, and run the gate's tasks on it."""

from typing import Any

from lm_eval import simple_evaluate
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..errors import InputError
from ..layers.expert_group import ExpertGroup
from ..loading.model import load_requested
from ..loading.request import LoadRequest, resolve_request
from ..loading.source import HUB_OPTIONS, read_source
from ..log import logger
from .gate import Gate
from .harness import EngineLM
from .tasks import Tasks


def measure(
    gate: Gate, tasks: Tasks, adapter: str | None, trust_remote_code: bool, expert_group: ExpertGroup
) -> dict[str, Any]:
    """Return the harness's results, by task and metric."""
    if gate.trust_remote_code and not trust_remote_code:
        logger.info("A file cannot turn on `trust_remote_code`. If the model needs it, pass --trust-remote-code.")
    options = {"trust_remote_code": trust_remote_code}
    request = resolve_request(gate.model_name, adapter, gate.weight_format, None, options)
    tokenizer = _tokenizer(request)
    if gate.apply_chat_template and not tokenizer.chat_template:
        raise InputError(f"`apply_chat_template` is set, and {gate.model_name} has no chat template.")
    measured = simple_evaluate(
        EngineLM(
            load_requested(request, expert_group=expert_group), tokenizer, gate.max_model_len, gate.kv_cache_dtype
        ),
        tasks=tasks.loaded,
        task_manager=tasks.manager,
        num_fewshot=gate.num_fewshot,
        limit=gate.limit,
        gen_kwargs=gate.gen_kwargs,
        apply_chat_template=gate.apply_chat_template,
        fewshot_as_multiturn=gate.fewshot_as_multiturn,
        log_samples=False,
        bootstrap_iters=1000,
    )
    # The harness returns nothing on other ranks than the first.
    return measured["results"] if measured else {}


def _tokenizer(request: LoadRequest) -> PreTrainedTokenizerBase:
    """Load the tokenizer that the adapter was trained with, or else that of the base."""
    if request.adapter and request.adapter.has_tokenizer:
        name = str(request.adapter.folder)
        options = {}
    else:
        source = read_source(str(request.base), **request.options)
        name = source.name
        # Reading the config again may need the checkpoint's own code, where the model does not.
        options = {key: source.options[key] for key in HUB_OPTIONS if key in source.options} | {"config": source.config}
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=request.options["trust_remote_code"], **options)
    except (OSError, ValueError) as error:
        raise InputError(f"The tokenizer of {name} cannot be read: {error}") from error
