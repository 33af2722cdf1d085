"""Hashes of tensors, computed where the tensor lies."""

from functools import cache

import torch
import xxhash
from torch.distributed.tensor import DTensor

_CHUNK = 2**21  # words


def digest(tensor: torch.Tensor) -> str:
    """Of its type, shape and bits. A GPU and a CPU give different ones."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    data = bytes_of(local)
    found = xxhash.xxh3_128(f"{local.dtype}{tuple(local.shape)}".encode())
    found.update((data if data.is_cpu else weighted_sums(data).cpu()).numpy().data)
    return found.hexdigest()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of its elements. This copies only a tensor that is not laid out so."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def weighted_sums(data: torch.Tensor) -> torch.Tensor:
    """A universal hash of bytes that a GPU can compute: any change is missed with a chance of 2**-32 at most."""
    is_aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
    words = data.view(torch.int32) if is_aligned else data
    weights = _weights(data.device)
    return torch.stack([(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHUNK)])


@cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, [_CHUNK], generator=generator, device="cpu").to(device)
