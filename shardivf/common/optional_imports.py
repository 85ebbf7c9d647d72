"""Import of the optional dependencies that only some features need."""

import importlib
from typing import Any

from shardivf.errors import Error

_EXTRA_BY_PACKAGE = {
    "pyarrow": "tables",
    "h5py": "hdf5",
    "matplotlib": "plot",
    "prometheus_client": "metrics",
    "langchain_core": "langchain",
}


def import_optional(module_name: str) -> Any:
    """Return the module, or raise an `Error` that says how to install it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        raise Error(
            f"this feature requires {package}: run `pip install {package}`, "
            f"or install shardivf with its extra `{_EXTRA_BY_PACKAGE[package]}`"
        ) from error
