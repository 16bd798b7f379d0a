"""verl's own FSDP engine, built and called as its workers do. For tests inside a verl environment."""

import torch
from tensordict import TensorDict
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine import EngineRegistry


def model_config(folder, attention="sdpa", **options):
    # The YAML's default, which the class lacks.
    options.setdefault("fused_kernel_options", {"impl_backend": "torch"})
    return HFModelConfig(path=folder, override_config={"attn_implementation": attention}, **options)


def build(folder, role="actor", *, dtype="fp32", engine=None, **model):
    kind = "value_model" if role == "critic" else "language_model"
    engine = {"strategy": "fsdp2", "use_torch_compile": False, **(engine or {})}
    built = EngineRegistry.new(
        model_type=kind,
        backend=engine["strategy"],
        model_config=model_config(folder, model_type=kind, **model),
        engine_config=FSDPEngineConfig(
            model_dtype="fp32",
            forward_only=role == "reference",
            mixed_precision={"param_dtype": dtype},
            **engine,
        ),
        optimizer_config=FSDPOptimizerConfig(lr=1e-2, total_training_steps=10),
        checkpoint_config=CheckpointConfig(),
    )
    built.initialize()
    return built


def batch(engine, sequences):
    """All of `sequences` in one micro-batch."""

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    data = TensorDict(
        input_ids=nested(sequences),
        position_ids=nested(torch.arange(len(sequence)) for sequence in sequences),
        loss_mask=nested(torch.ones_like(sequence) for sequence in sequences),
        batch_size=len(sequences),
    )
    tensordict_utils.assign_non_tensor(
        data,
        temperature=1.0,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=len(sequences),
        use_remove_padding=engine.model_config.use_remove_padding,
        use_fused_kernels=engine.model_config.use_fused_kernels,
    )
    return data


def per_token(output):
    """Log-probs or values, less each sequence's last, which verl scores against another's first token."""
    (rows,) = output.values()
    return torch.cat([row[:-1] for row in rows.unbind()]).float()


def infer(engine, sequences):
    with engine.eval_mode():
        return per_token(engine.infer_batch(batch(engine, sequences))["model_output"])


def loss(model_output, **_):
    return per_token(model_output).sum(), {}


def gradients(engine, sequences):
    with engine.train_mode():
        engine.forward_backward_batch(batch(engine, sequences), loss)
        return torch.cat([weight.grad.full_tensor().flatten() for weight in engine.module.parameters()])


def train(engine, sequences):
    with engine.train_mode():
        engine.train_batch(batch(engine, sequences), loss)


def sequences(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(4, 40, (length,), generator=generator) for length in lengths]
