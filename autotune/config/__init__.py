"""What a config may say. docs/config.md is generated from these models."""

from autotune.config.run import Config

__all__ = ["Config"]
