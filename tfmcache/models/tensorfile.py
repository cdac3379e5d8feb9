"""Our stored files: safetensors with a kind, a format version, a JSON header and a checksum."""

import hashlib
import json
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from tfmcache.errors import InputError

STAMP = ("format", "format_version", "sha256")  # the keys that `pack` adds to a header


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, Any]


def digest(tensors: dict[str, Tensor], header: dict[str, Any]) -> str:
    hashed = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():  # an empty one from NumPy has a stride that cannot be viewed as bytes
            hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def pack(kind: str, version: int, tensors: dict[str, Tensor], header: dict[str, Any]) -> bytes:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {key: json.dumps(value) for key, value in header.items()}
    stamp = dict(zip(STAMP, (f"tfmcache {kind}", str(version), digest(tensors, header)), strict=True))
    return safetensors.torch.save(tensors, metadata | stamp)


def check_version(kind: str, newest: int, found: Any, source: str) -> None:
    if str(found) not in map(str, range(1, newest + 1)):
        raise InputError(f"{source} has {kind} format {found}, but this tfmcache reads {newest}: upgrade it")


def unpack(kind: str, version: int, content: bytes, source: str) -> Contents:
    """Reads formats up to `version`. `source` names the file in messages."""
    try:
        tensors = safetensors.torch.load(content)
        # The library gives metadata only for files on disk; it is the JSON after an 8-byte length.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__", {})
        if metadata.pop("format", None) != f"tfmcache {kind}":
            raise InputError(f"{source} is not a tfmcache {kind}")
        check_version(kind, version, metadata.pop("format_version"), source)
        checksum = metadata.pop("sha256")
        header = {key: json.loads(value) for key, value in metadata.items()}
    except (safetensors.SafetensorError, json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise InputError(f"{source} is damaged, cut short or not a tfmcache {kind} ({error})") from None
    if digest(tensors, header) != checksum:
        raise InputError(f"{source} is damaged: its checksum does not match")
    return Contents(tensors, header)
