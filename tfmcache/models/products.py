"""Large matrix products on a CPU. Torch's own go through MKL, which runs at half speed on AMD's cores."""

import torch
from torch import Tensor

FEWEST_TERMS = 1 << 22  # for which oneDNN repays the kernel that it compiles for each new shape


def product(first: Tensor, second: Tensor) -> Tensor:
    """first @ second, for (streams, rows, inner) and (streams, inner, columns)."""
    needs_gradient = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    is_large = not torch.jit.is_tracing() and first[0].numel() * second.shape[-1] >= FEWEST_TERMS
    if needs_gradient or not (is_large and first.is_cpu and torch.backends.mkldnn.is_available()):
        return first @ second
    pairs = zip(first.expand(len(second), -1, -1), second.mT, strict=True)
    results = [torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "") for left, right in pairs]
    return results[0][None] if len(results) == 1 else torch.stack(results)
