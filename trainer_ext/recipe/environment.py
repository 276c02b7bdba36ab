"""A recipe's `env`: variables to set, or the names of those that must be set already. This imports no torch."""

import os
import re

from ..errors import InputError
from .settings import Given

# Variables that name a program or a library to run.
_RUNS_CODE = re.compile(
    r"^(LD_|DYLD_|PYTHON|BASH_|GIT_|TRITON_|TORCHINDUCTOR_|CUDA_INJECTION|XDG_)|^(CC|CXX|ENV|SHELL|HOME|PATH)$"
    r"|PLUGIN|EXECUTABLE|REMOTE_CODE|LOCAL_KERNELS|MODULES_CACHE|_HOME$(?<!HF_HOME)|(?<!WANDB_)PATH$"
)


def read_environment(setting: Given) -> dict[str, str]:
    """Return the variables that `env` stands for. Any value may be a secret, so no message shows one."""
    env = setting.load(as_text=("null", "bool", "int", "float"))
    if isinstance(env, list) and all(isinstance(name, str) and name.isidentifier() for name in env):
        missing = [name for name in env if name not in os.environ]
        if missing:
            raise InputError(
                f"{setting.place}: `env` takes {', '.join(missing)} from the environment, where it is not set."
                " Export it, or remove it from the recipe."
            )
        return {name: os.environ[name] for name in env}
    if not (isinstance(env, dict) and all(isinstance(value, str) for value in env.values())):
        raise InputError(f"{setting.place}: `env` must map names to plain values, or list names.")
    for name, value in env.items():
        if not name.isidentifier() or re.search("[\0\ud800-\udfff]", value):
            raise InputError(f"{setting.place}: {re.split('[=:]', name)[0]!r} in `env` is not a valid variable.")
        if _RUNS_CODE.search(name):
            raise InputError(f"{setting.place}: {name} can make a program run, so a recipe cannot set it. Export it.")
    return env
