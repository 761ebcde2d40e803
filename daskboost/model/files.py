"""Reading a saved model."""

import os

from daskboost.model.atomic import PathLike, read_bytes
from daskboost.model.io.json_format import decode
from daskboost.model.model import Model


def load(path: PathLike) -> Model:
    """Read the model that `Model.save` wrote at a local path or an fsspec URL.

    No code is run. A file that is truncated, inconsistent or from a newer release raises ValueError.
    """
    return Model(**decode(read_bytes(path), f"The model file {os.fspath(path)}"))
