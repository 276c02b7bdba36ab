"""The installed versions of this library and of those it runs on."""

from importlib import metadata

PACKAGES = ("trainer-ext", "torch", "triton", "transformers", "peft", "trl", "accelerate")


def versions() -> dict[str, str | None]:
    return {name: next((each.version for each in metadata.distributions(name=name)), None) for name in PACKAGES}
