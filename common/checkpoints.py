"""`.pt` files of tensors and plain values, read without unpickling."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .errors import InputError
from .storage import Record, add_format_header, validate_format_header, write_atomically


def write_checkpoint(path: Path, format_name: str, contents: Mapping[str, Any]) -> None:
    # Through memory, so that the bytes do not depend on the name and a full disk is an OSError.
    buffer = io.BytesIO()
    torch.save(add_format_header(format_name, contents), buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_checkpoint(path: Path, format_name: str) -> Record:
    buffer = io.BytesIO(path.read_bytes())
    try:
        contents = torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is corrupt or not a {format_name} file; check the path"
        ) from error
    return validate_format_header(path, format_name, contents)
