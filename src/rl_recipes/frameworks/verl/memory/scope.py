"""The settings that each method covers. Any other value makes a job unmodelled, which never blocks it."""

from collections.abc import Mapping
from typing import Any

from rl_recipes.base.problems import either, show
from rl_recipes.estimates.memory import Unmodelled
from rl_recipes.frameworks.verl.config import ACTOR, MODEL, ROLLOUT
from rl_recipes.frameworks.verl.layout import Layout

Scope = Mapping[str, tuple[Any, ...]]
"""Key -> the values that are covered. `{role}`, `{engine}` and `{model}` stand for each role's sections."""

OFF = (None, False, 0)
TRACE: Scope = {
    "model_engine": ("dp",),
    "{role}.strategy": ("fsdp", "fsdp2"),
    "{engine}.qat.enable": OFF,
    "{model}.use_liger": OFF,
    "{model}.lora_adapter_path": OFF,
    "{model}.lora.rank": OFF,
    "{model}.hf_config_path": OFF,
    f"{MODEL}.fused_kernel_options.impl_backend": ("torch", None),
    f"{MODEL}.mtp.enable": OFF,
    f"{ROLLOUT}.name": ("vllm",),
    f"{ROLLOUT}.dtype": ("bfloat16", "float16", "float32"),
    f"{ROLLOUT}.quantization": OFF,
    f"{ROLLOUT}.pipeline_model_parallel_size": (1,),
    f"{ROLLOUT}.disaggregation.enabled": OFF,
    f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype": (None, "auto"),
    f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes": OFF,
    f"{ROLLOUT}.engine_kwargs.vllm.cpu_offload_gb": OFF,
    "trainer.v1.trainer_mode": ("sync", "colocate_async"),
    "reward.reward_model.enable": OFF,
    "distillation.enabled": OFF,
}
ESTIMATE: Scope = {
    **TRACE,
    "{role}.optim.optimizer": ("AdamW", "Adam", None),
    "{role}.optim.optimizer_impl": ("torch.optim", None),
    "{engine}.wrap_policy.min_num_params": OFF,
    "{model}.lora.merge": OFF,
    "{model}.exclude_modules": OFF,
    f"{ACTOR}.calculate_sum_pi_squared": OFF,
}
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")


def require(layout: Layout, scope: Scope) -> None:
    """Raise `Unmodelled` unless the scope covers the job's settings and its model."""
    for pattern, covered in scope.items():
        for role in layout.roles():
            key = pattern.format(role=role.section, engine=role.engine, model=role.model)
            if (value := layout.config.get(key)) not in covered:
                hint = "" if pattern in TRACE else " `recipe memory --exact` covers it."
                raise Unmodelled(f"{key}={show(value)} is outside the memory model.{hint}")
            if key == pattern:
                break
    shape = layout.shape()
    if shape.experts or shape.family not in FAMILIES:
        kind = "a mixture of experts" if shape.experts else f"a {shape.family} model"
        raise Unmodelled(
            f"{layout.job.model.name} is {kind}; the memory model covers dense {either(FAMILIES)}."
        )
