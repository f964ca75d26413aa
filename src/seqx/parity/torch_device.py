"""Whether PyTorch can use a device, which it may not where ONNX Runtime can."""

from seqx.errors import InputError
from seqx.runtime.device import Device


def require_in_torch(device: Device) -> None:
    import torch

    if device.is_gpu and device.index >= (count := torch.cuda.device_count()):
        raise InputError(f"Cannot use {device}: PyTorch {torch.__version__} sees {count} GPUs.")
