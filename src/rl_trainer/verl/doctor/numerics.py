"""Packed attention and chunked log-probs in verl's engine, against transformers' plain forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_trainer.doctor import Check, judged
from rl_trainer.verl.doctor.small import ACTOR, MODEL, SmallJob, adapter_of, local, weights_of
from rl_trainer.verl.memory import step

ATTENTION, HEAD = "packed attention", "chunked log-probs"
FIXES = {
    ATTENTION: f"Set {MODEL}.override_config.attn_implementation=eager, which is slower, and the same for "
    "critic.model. If the check still fails, the device computes wrongly: use another machine.",
    HEAD: f"Set {ACTOR}.fsdp_config.use_torch_compile=false, and the same for ref. If that does not help, "
    f"set {MODEL}.use_fused_kernels=false and run `recipe fit`, as the logits then take more memory. "
    "If packed attention fails too, suspect the device and use another machine.",
}

PROMPTS = (40, 1, 67, 9, 23, 5)
RESPONSES = (301, 17, 1, 290, 64, 390)
"""Uneven, with the shortest of each kind, and together more than the head's largest block."""
TEMPERATURE = 0.7


@dataclass(frozen=True)
class Tolerance:
    value: float
    """The largest difference in one token's log-prob or entropy."""
    gradient: float
    """The norm of the difference in one parameter's gradient, as a share of that gradient's norm."""


# In bfloat16 on a CPU, rounding gives about a quarter of these. A leak between sequences gives over 1.
FLOAT32, HALF = Tolerance(1e-3, 1e-3), Tolerance(0.5, 0.15)


@dataclass(frozen=True)
class Outcome:
    values: Tensor
    """A row of the response tokens' log-probs, and one of their entropies if those were asked for."""
    gradients: Mapping[str, Tensor]


def attention(job: SmallJob) -> Check:
    """Check packed attention with the plainest head, so that a fault in the head does not fail it."""
    settings = {f"{MODEL}.use_fused_kernels": False, f"{ACTOR}.fsdp_config.use_torch_compile": False}
    return _compare(ATTENTION, job, settings, entropy=False)


def head(job: SmallJob) -> Check:
    """Check the job's own head with eager attention, so that a fault in attention does not fail it."""
    settings = {f"{MODEL}.override_config.attn_implementation": "eager"}
    return _compare(HEAD, job, settings, entropy=True)


def sequences(job: SmallJob) -> list[Tensor]:
    generator = torch.Generator().manual_seed(1)
    lengths = map(sum, zip(PROMPTS, RESPONSES, strict=True))
    return [torch.randint(job.model["vocab_size"], (length,), generator=generator) for length in lengths]


def one_micro_batch(worker: Any, rows: list[Tensor], *, entropy: bool) -> Any:
    options = {
        "temperature": TEMPERATURE,
        "calculate_entropy": entropy,
        "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": len(rows),
        "global_batch_size": len(rows),
        "use_remove_padding": worker.model_config.use_remove_padding,
        "use_fused_kernels": worker.model_config.use_fused_kernels,
    }
    return step.batch(rows, list(RESPONSES), options)


def _compare(name: str, job: SmallJob, settings: Mapping[str, Any], *, entropy: bool) -> Check:
    rows = sequences(job)
    # The loss weighs each value differently, so that a gradient that goes to the wrong token shows.
    factors = torch.randn(1 + entropy, sum(RESPONSES), generator=torch.Generator().manual_seed(2))
    worker = job.actor(settings)
    engine = worker.engine
    if adapter := adapter_of(engine):
        _add_noise(engine, job.model["initializer_range"] / 4)
    weights = weights_of(engine)
    data = one_micro_batch(worker, rows, entropy=entropy)
    with engine.eval_mode():
        inferred = of_responses(engine.infer_batch(data)["model_output"]).cpu()
    ours = _in_engine(engine, data, factors)
    plain = _in_transformers(job.plain(weights, adapter), rows, factors)

    value = (torch.stack([inferred, ours.values]) - plain.values).abs().max().item()
    gradient = _worst_relative_error(ours.gradients, plain.gradients)
    allowed = FLOAT32 if engine._autocast_dtype == torch.float32 else HALF
    figure = (
        f"In {str(engine._autocast_dtype).removeprefix('torch.')}, values differ by {value:.1e} "
        f"(limit {allowed.value:g}) and gradients by {gradient:.1e} (limit {allowed.gradient:g})."
    )
    return judged(name, value <= allowed.value and gradient <= allowed.gradient, figure, FIXES[name])


def _add_noise(engine: Any, deviation: float) -> None:
    """Add noise to a new adapter. Half of it is zero, which would make the other half's gradient zero."""
    with engine.train_mode(), torch.no_grad():
        for parameter in engine.module.parameters():
            if parameter.requires_grad:
                local(parameter).add_(torch.randn_like(local(parameter)), alpha=deviation)


def of_responses(output: Mapping[str, Tensor]) -> Tensor:
    """Return the responses' log-probs and any entropies. verl gives a position the next token's figure."""

    def responses(rows: Tensor) -> Tensor:
        return torch.cat([row[-size - 1 : -1] for row, size in zip(rows.unbind(), RESPONSES, strict=True)])

    return torch.stack([responses(output[key]).float() for key in ("log_probs", "entropy") if key in output])


def _in_engine(engine: Any, data: Any, factors: Tensor) -> Outcome:
    """Run a pass in verl's engine. Gradients overwrite the weights, which alone FSDP1 gives by name."""
    outputs = []

    def loss(model_output: Mapping[str, Tensor], **_: Any) -> tuple[Tensor, dict[str, Any]]:
        values = of_responses(model_output)
        outputs.append(values.detach().cpu())
        return (values * factors.to(values.device)).mean(), {}

    with engine.train_mode():
        engine.forward_backward_batch(data, loss)
        with torch.no_grad():
            for parameter in engine.module.parameters():
                if parameter.grad is not None:
                    local(parameter).copy_(local(parameter.grad))
    scale = engine.scaler.get_scale() if engine.scaler else 1
    return Outcome(outputs[0], {name: value.float() / scale for name, value in weights_of(engine).items()})


def _in_transformers(model: Any, rows: list[Tensor], factors: Tensor) -> Outcome:
    """Run the same pass in transformers, one sequence at a time and with all of its logits."""
    parts = []
    for row, size in zip(rows, RESPONSES, strict=True):
        logits = model(row[None], use_cache=False).logits[0, -size - 1 : -1]
        log_probs = (logits / TEMPERATURE).log_softmax(-1)
        chosen, entropy = log_probs[range(size), row[-size:]], -(log_probs.exp() * log_probs).sum(-1)
        parts.append(torch.stack([chosen, entropy])[: len(factors)])
    values = torch.cat(parts, dim=1)
    (values * factors).mean().backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return Outcome(values.detach(), gradients)


def _worst_relative_error(ours: Mapping[str, Tensor], plain: Mapping[str, Tensor]) -> float:
    """Return the largest relative error of a gradient, taking none as under a tenth of the median one."""
    norms = torch.stack([value.norm() for value in plain.values()])
    differences = torch.stack([(ours[name] - value).norm() for name, value in plain.items()])
    return (differences / norms.clamp(min=norms.median() / 10)).max().item()
