"""nn.TransformerEncoder's shortcut for padded batches, which capture cannot take and which changes the result.

Where every row's padding is at its end, or is taken to be, PyTorch drops the padded steps, and gives zeros for them.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def without_shortcuts(model: nn.Module) -> Iterator[None]:
    """Attention layers take their plain path, and encoders still give what their shortcut would."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, enabled)
        torch.backends.mha.set_fastpath_enabled(False)
        for module in model.modules() if enabled else ():
            is_encoder = (
                isinstance(module, nn.TransformerEncoder) and type(module).forward is nn.TransformerEncoder.forward
            )
            if is_encoder and getattr(module, "use_nested_tensor", False):
                padding = _Padding()
                stack.enter_context(module.register_forward_pre_hook(padding.find, with_kwargs=True))
                stack.enter_context(module.layers[-1].register_forward_hook(padding.clear))  # type: ignore[index, union-attr]
        yield


class _Padding:
    def __init__(self) -> None:
        self._dropped: Tensor | None = None

    def find(self, encoder: nn.Module, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(encoder.forward).bind(*args, **kwargs)
        padding, self._dropped = call.arguments.get("src_key_padding_mask"), None
        if padding is None or call.arguments.get("mask") is not None or call.arguments["src"].dim() != 3:
            return None
        padded = padding != 0
        beyond = torch.arange(padded.shape[1], device=padded.device) >= (~padded).sum(1, keepdim=True)
        taken = (beyond == padded).all() | (not getattr(encoder, "mask_check", True))
        hidden = torch.zeros_like(padding).masked_fill(beyond, -torch.inf if padding.is_floating_point() else True)
        call.arguments["src_key_padding_mask"], self._dropped = torch.where(taken, hidden, padding), beyond & taken
        return call.args, call.kwargs

    def clear(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        dropped, self._dropped = self._dropped, None
        return output if dropped is None else output.masked_fill(dropped[..., None], 0)
