"""The exact GPU memory of a verl job, traced with no GPU.

trace        one job, from the host's request to the peak of each phase
ledger       who holds how much, and when
fake_cuda    tensors that say `cuda` and have no memory behind them; needs only torch
driver       the parts of `torch.cuda` that would call NVIDIA's driver; needs only torch
substitutes  everything else that the trace replaces, each with its reason
step         verl's workers, taken through one training step
engine       vLLM's side of the GPU
measure      the same step with real tensors, on the device at hand
"""
