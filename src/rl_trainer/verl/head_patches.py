"""Our changes to how verl's FSDP engine turns hidden states into log-probs. Without `HEAD`, it is verl's."""

from contextvars import ContextVar
from typing import Any

from rl_trainer.verl.patches import FSDP, Patch, around


def chunked_head(fsdp: Any) -> None:
    """verl's chunked head reads `lm_head.weight` while FSDP2 has an untied one sharded, and leaves out a
    bias, a cap or a scale on the logits. It also takes the prompt's logits, the entropy and a frozen weight's
    gradient, whether or not they are used.
    """

    @around(fsdp, "apply_monkey_patch")
    def keep_the_forward(apply: Any, model: Any, **options: Any) -> None:
        apply(model, **{**options, "use_fused_kernels": False})

    @around(fsdp.FSDPEngine, "_build_module")
    def build(original: Any, self: Any) -> Any:
        from rl_trainer.verl.head import use_chunked_head

        model, config = original(self), self.model_config
        if config.use_fused_kernels and config.model_type == "language_model":
            backend = (config.fused_kernel_options or {}).get("impl_backend") or "torch"
            use_chunked_head(model, backend, compiled=self.engine_config.use_torch_compile)
            self.has_chunked_head = True
            print(f"Using rl_trainer's chunked head with the {backend} backend, in place of verl's patch.")
        return model

    @around(fsdp.FSDPEngineWithLMHead, "prepare_model_inputs")
    def name_the_scored_tokens(original: Any, self: Any, micro_batch: Any) -> Any:
        from rl_trainer.verl import scored_tokens

        inputs, output_args = original(self, micro_batch)
        if getattr(self, "has_chunked_head", False) and _option(fsdp, micro_batch, "use_fused_kernels"):
            inputs["with_entropy"] = _option(fsdp, micro_batch, "calculate_entropy")
            if "shift_labels" in inputs:
                inputs["scored"] = scored_tokens.in_packed_row(
                    micro_batch, output_args["pad_size"], sequence_parallel=self.use_ulysses_sp
                )
            else:
                inputs["shift_labels"] = inputs["input_ids"].roll(-1, 1)
                inputs["scored"] = scored_tokens.in_padded_rows(micro_batch, inputs["attention_mask"])
        return inputs, output_args


def log_probs_in_blocks(fsdp: Any) -> None:
    """Without flash-attn, verl's unchunked log-probs loop over single tokens, and keep a float32 copy of
    the logits. Like flash-attn's kernel, ours keep only the logits, and turn them into their gradient.
    """
    if fsdp.verl_F.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE:
        return
    compiles = ContextVar("compiles", default=False)
    shares_logits = ContextVar("shares_logits", default=True)

    @around(fsdp.FSDPEngineWithLMHead, "prepare_model_outputs")
    def note_the_settings(
        original: Any, self: Any, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any
    ) -> Any:
        compiles.set(self.engine_config.use_torch_compile)
        shares_logits.set(_option(fsdp, micro_batch, "distillation_use_topk"))  # Its gradient may read them.
        return original(self, output, output_args, micro_batch, logits_processor_func)

    @around(fsdp, "logprobs_from_logits")
    def in_blocks(_original: Any, logits: Any, labels: Any, inplace_backward: bool = True) -> Any:
        from rl_trainer.verl.log_probs import Softmax, of_logits

        overwrite = inplace_backward and not shares_logits.get()
        return of_logits(logits, labels, Softmax(compiled=compiles.get()), overwrite=overwrite)


def _option(fsdp: Any, micro_batch: Any, name: str) -> bool:
    return bool(fsdp.tu.get_non_tensor_data(micro_batch, name, default=False))


HEAD: tuple[Patch, ...] = ((FSDP, chunked_head), (FSDP, log_probs_in_blocks))
