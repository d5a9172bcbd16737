"""Telling the types of libraries that torchreg does not import."""

import sys


def is_instance(value: object, *paths: str) -> bool:
    """Of a class that is named by its import path. If its module is not loaded, nothing can be one."""
    for module, _, name in (path.rpartition(".") for path in paths):
        if (kind := getattr(sys.modules.get(module), name, None)) is not None and isinstance(value, kind):
            return True
    return False


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def is_decoder_cache(value: object) -> bool:
    return is_instance(value, "transformers.cache_utils.Cache")
