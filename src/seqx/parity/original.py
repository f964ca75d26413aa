"""The PyTorch model behind an exported file, called the way the file is."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch

from seqx import calling
from seqx.calling.namespaces import Namespace, namespaces_used
from seqx.calling.precision import as_input, as_pairs, from_pairs, widened
from seqx.calling.preserving import preserved
from seqx.errors import InputError
from seqx.idioms.corrections import adjusted
from seqx.idioms.repeated_calls import run_in_calls
from seqx.runtime.manifest import BATCH, TIME, Manifest


class Original:
    """NumPy inputs in, NumPy outputs out, both in the manifest's order.

    `example` is the named arguments used at export. It supplies the classes of nested arguments.
    """

    def __init__(self, model: torch.nn.Module, manifest: Manifest, example: Mapping[str, Any] | None = None) -> None:
        self.model, self.manifest, self._example = model, manifest, example
        self.device: torch.device | None = None  # for the inputs; by default that of the parameters
        self._namespaces: list[Namespace] = []

    @property
    def is_as_exported(self) -> bool:
        """Or else its user may have called it since."""
        return self._example is not None

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        with calling.evaluating(self.model):
            if self.manifest.adjustments and not self._namespaces:
                self._find_namespaces(self._first_row(inputs))
            with adjusted(self.model, self._namespaces, self.manifest.adjustments):
                result = self._run(inputs)
        outputs = []
        for spec in self.manifest.outputs:
            value = as_pairs(calling.follow(result, spec.route))
            if spec.last_of is not None:
                value = value.narrow(spec.last_of, -1, 1)
            value = value.float() if value.dtype is torch.bfloat16 else value  # as the file gives it
            outputs.append(value.detach().cpu().numpy().copy())
        return tuple(outputs)

    def _find_namespaces(self, inputs: Sequence[np.ndarray]) -> None:
        """The model may get further only when the code that it has reached so far is corrected."""
        results: list[Any] = []

        def attempt() -> None:
            with suppress(Exception), adjusted(self.model, self._namespaces, self.manifest.adjustments):
                results.append(self._run(inputs))

        while not results and len(found := namespaces_used(attempt)) > len(self._namespaces):
            self._namespaces = found

    def in_float32(self) -> AbstractContextManager[Any]:
        """Calls belong inside this, since a half-precision model is exported as float32."""
        return widened(self.model)

    def example_inputs(self, given: Any = None) -> tuple[np.ndarray, ...] | None:
        """The file's inputs among some arguments of `forward`. By default, among those of a real example."""
        if given is not None:
            named = calling.name_arguments(self.model, given if isinstance(given, tuple | list | Mapping) else (given,))
        elif self._example is None or any(spec.sampler.get("synthetic") for spec in self.manifest.inputs):
            return None
        else:
            named = dict(self._example)
        found = dict(calling.leaves(named))
        for spec in self.manifest.inputs:
            if not isinstance(found.get(tuple(spec.route)), torch.Tensor | np.ndarray):
                raise InputError(f"The example has no tensor for {spec.name}, which the file takes.")
        tensors = (torch.as_tensor(found[tuple(spec.route)]) for spec in self.manifest.inputs)
        if given is not None and self.manifest.calls and self.manifest.calls.adds_time:
            tensors = (
                t.unsqueeze(spec.shape.index(TIME)) for t, spec in zip(tensors, self.manifest.inputs, strict=True)
            )
        return tuple(as_pairs(as_input(self.model, tensor)).numpy(force=True) for tensor in tensors)

    def _first_row(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        takes_one = self.manifest.min_batch == 1
        return [
            np.take(array, [0], spec.shape.index(BATCH)) if BATCH in spec.shape and takes_one else array
            for spec, array in zip(self.manifest.inputs, inputs, strict=True)
        ]

    def _run(self, inputs: Sequence[np.ndarray]) -> Any:
        device = self.device or next((tensor.device for tensor in self.model.parameters()), None)
        # Copies, because a model may write into its inputs.
        tensors = {
            tuple(spec.route): from_pairs(torch.tensor(np.array(array, order="C"), device=device), spec.is_complex)
            for spec, array in zip(self.manifest.inputs, inputs, strict=True)
        }
        if self._example is not None:
            arguments = calling.replace_leaves(dict(self._example), tensors)
        else:
            fixed = {tuple(route): value for route, value in self.manifest.fixed_arguments}
            arguments = calling.assemble(self.model, tensors | fixed)
        if self.manifest.calls is None:
            return calling.call(self.model, arguments)
        with preserved(self.model):
            return run_in_calls(self.model, self.manifest.calls, self.manifest.inputs, arguments)
