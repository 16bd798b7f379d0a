"""verl's CPU rollout."""

import functools
from typing import Any

import torch

from rl_trainer.bench import MODEL, Base, Batch
from rl_trainer.verl.cpu import generate


class Engine(Base):
    library: Any = generate

    def __init__(self, batch: Batch, options: dict[str, Any]) -> None:
        self.model = self.library.load(MODEL)
        requests = [
            generate.Request(
                prompt=tuple(row), max_tokens=batch.response_tokens, seed=seed, **options["sampling"]
            )
            for seed, row in enumerate(batch.token_rows(options["template"]))
        ]
        size = options["max_num_seqs"]
        self.batches = [requests[start : start + size] for start in range(0, len(requests), size)]

    def generate(self) -> list[list[int]]:
        return [each.tokens for batch in self.batches for each in self.library.generate(self.model, batch)]

    @torch.inference_mode()
    def reference(self) -> None:
        """Like decoding, it streams more weights than a cache holds through short parallel kernels."""
        rows = torch.ones(8, 512)
        for _ in range(12):
            for up, down in _layers():
                hidden = torch.nn.functional.silu(_product(rows, up))
                rows = torch.nn.functional.rms_norm(rows + _product(hidden, down), [512])


@functools.cache
def _layers() -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(torch.full((1024, 512), 1e-3), torch.full((512, 1024), 1e-3)) for _ in range(96)]


def _product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return rows @ weight.T
