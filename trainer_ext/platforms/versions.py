"""The installed versions of this library and of those it runs on."""

from importlib import metadata

PACKAGES = ("trainer-ext", "torch", "triton", "transformers", "peft", "trl", "accelerate")


def versions() -> dict[str, str | None]:
    """Return each package's version, or None if it is not installed. Nothing is imported."""
    return {name: next((found.version for found in metadata.distributions(name=name)), None) for name in PACKAGES}
