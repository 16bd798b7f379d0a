"""Estimates the bytes that verl's training process holds on one GPU.

A phase's peak is the fullest of a few moments, each of which is a sum of tensors that exist together.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from rl_recipes.estimates.usage import ADAM_MOMENTS, FLOAT32, GIB, Parts, Usage, add, fullest
from rl_recipes.frameworks.verl.memory import gpu, tensors
from rl_recipes.frameworks.verl.memory.setup import FsdpModel, MicroBatch, Setup

# Allowances for host RAM: Ray with verl's driver and agents, and for each GPU a worker and vLLM's process.
_HOST_PER_NODE, _HOST_PER_GPU = 12 * GIB, 6 * GIB
_LAYERS_IN_FLIGHT = 2
"""The layer whose backward pass is running, and the next one, which is prefetched."""


def usage(setup: Setup) -> Usage:
    """Estimate the peak of every phase, with vLLM's share of the GPU added."""
    models = [ShardedModel(setup, each) for each in (setup.actor, setup.critic, setup.reference) if each]
    actor = models[0]

    def held_by_others(active: ShardedModel) -> Parts:
        """The actor and the reference model still hold the roots that their log-probs gathered."""
        others = [each for each in models if each is not active]
        roots = sum(each.root_left_by_inference for each in others if not each.model.is_critic)
        return add({"weights": roots}, *(each.resting() for each in others))

    phases = {
        "rollout": add(actor.after_sync(), held_by_others(actor)),
        "log-probs": fullest(add(each.inference(), held_by_others(each)) for each in models),
        "actor update": add(actor.update(), held_by_others(actor)),
        "weight sync": add(actor.sync(), held_by_others(actor)),
    }
    if setup.critic:
        phases["critic update"] = add(models[1].update(), held_by_others(models[1]))
    return gpu.usage(setup, "estimate", phases, gpu.estimate_vllm(setup), host=_host_bytes(setup, models))


@dataclass(frozen=True)
class ShardedModel:
    """One model under FSDP, which gathers a unit at a time: each layer, and the embeddings at the root.

    The properties that return an int count parameters, and all else is in bytes.
    """

    setup: Setup
    model: FsdpModel

    @property
    def embedding(self) -> int:
        return self.setup.shape.vocab * self.setup.shape.hidden

    @property
    def embedding_and_head(self) -> int:
        has_own_head = not (self.setup.shape.tied_embeddings or self.model.is_critic)
        return self.embedding * (1 + has_own_head)

    @property
    def root(self) -> int:
        """The root stays gathered through a pass. FSDP2 makes untied embeddings units of their own."""
        return 0 if self.model.fsdp2 and not self.setup.shape.tied_embeddings else self.embedding_and_head

    @property
    def head_unit(self) -> int:
        return 0 if self.root or self.model.is_critic else self.embedding

    @property
    def layer(self) -> int:
        base = sum(rows * columns for rows, columns in tensors.layer_matrices(self.setup.shape).values())
        return base + tensors.adapter_parameters(self.setup.shape, self.model)

    @property
    def trainable_layer(self) -> int:
        return tensors.adapter_parameters(self.setup.shape, self.model) or self.layer

    @property
    def parameters(self) -> int:
        return self.setup.shape.layers * self.layer + self.embedding_and_head

    @property
    def trainable(self) -> int:
        return self.setup.shape.layers * self.trainable_layer if self.model.lora_rank else self.parameters

    @property
    def root_left_by_inference(self) -> float:
        """FSDP1 frees its root only in a backward pass."""
        return 0 if self.model.fsdp2 else self._gathered(self.root)

    def shard(self, parameters: float) -> float:
        return parameters * self.model.master_bytes / self.model.shards

    def resting(self, *, weights: bool = False, optimizer: bool = False) -> Parts:
        """Return what stays on the GPU between passes, and the offloaded parts that a flag asks for."""
        model = self.model
        if model.streams_from_host:
            return {}
        has_weights = weights or not model.offloads_weights
        has_optimizer = optimizer or not model.offloads_optimizer
        return {
            "weights": self.shard(self.parameters) * has_weights,
            "optimizer": ADAM_MOMENTS * self.shard(self.trainable) * has_optimizer,
        }

    def inference(self) -> Parts:
        model, shape, batch = self.model, self.setup.shape, self.model.inference
        copies = 2 if model.fsdp2 and model.shards > 1 else 1  # FSDP2 copies out of its gathering buffer.
        layers = copies if model.reshards else shape.layers
        width = tensors.inference_width(shape, has_lora=bool(model.lora_rank))
        logits = tensors.logit_bytes(self.setup, model, batch, training=False)
        head = copies * self.head_unit  # Its gathering buffer is freed only after the head has run.
        head_output = logits if model.chunked_head else batch.tokens * shape.vocab * model.compute_bytes
        second_copy = self.shard(self.parameters) * self._sync_pins_weights
        moments: list[Parts] = [
            {
                "weights": self._gathered(self.root + layers * self.layer),
                "activations": batch.tokens * (model.compute_bytes * width),
            },
            {"weights": self._gathered(self._root_beside_logits + self._kept_layers), "logits": logits},
            {"weights": self._gathered(copies * (self.root or self.embedding))},
            {"weights": self._gathered(head + self._kept_layers), "logits": head_output * bool(head)},
            {"weights": second_copy + self._gathered(self.root)},
        ]
        return add(self.resting(weights=True), fullest(moments))

    def update(self) -> Parts:
        assert self.model.update
        moments = self._update_moments(self.model.update)
        return add(self.resting(weights=True, optimizer=True), fullest(moments))

    def after_sync(self) -> Parts:
        return self.resting(weights=self._sync_pins_weights)

    def sync(self) -> Parts:
        """Return the peak of reading the weights, and of sending them to vLLM one tensor at a time."""
        model, rollout = self.model, self.setup.rollout
        per_gathered = model.master_bytes * (model.shards > 1)
        largest_tensor = self.embedding * per_gathered
        if model.lora_rank:
            summoned = 0 if model.fsdp2 else self.root if rollout.layered_summon else self.parameters
            reading, sending = float(summoned * per_gathered), 0.0
        elif model.fsdp2:
            is_on_host = model.streams_from_host or model.offloads_weights
            reading, sending = 0, largest_tensor + self.shard(self.embedding) * is_on_host
        else:
            # FSDP1's state dict is a copy, cut from each gathered unit. Tied embeddings are in it twice.
            state_dict = self.shard(self.parameters + self.embedding * self.setup.shape.tied_embeddings)
            reading = state_dict + (self.root + self.embedding) * per_gathered
            sending = state_dict + largest_tensor
        loaded = self.resting(weights=bool(model.lora_rank) or not model.fsdp2)
        while_sending = add(self.after_sync(), {"weights": sending + rollout.bucket_bytes})
        return fullest([add(loaded, {"weights": reading}), while_sending])

    def _update_moments(self, batch: MicroBatch) -> Iterator[Parts]:
        model, shape, compute = self.model, self.setup.shape, self.model.compute_bytes
        gradient_shard = 0 if model.streams_from_host else self.shard(self.trainable)
        gradients = gradient_shard
        if model.defers_sync and batch.accumulates:  # They stay whole until the last micro-batch.
            gradients = self.trainable * (FLOAT32 if model.fsdp2 else compute)
        earlier_gradients = gradients * batch.accumulates
        head_gradient = 0 if model.lora_rank or model.is_critic else self.embedding * compute

        layer_activations = batch.tokens * tensors.saved_per_token(shape, model)
        hidden_states = batch.tokens * shape.hidden * compute
        saving_layers = min(_LAYERS_IN_FLIGHT, shape.layers) if model.offloads_activations else shape.layers
        saved = saving_layers * (hidden_states if model.checkpoints else layer_activations)

        # The head, at the turn from the forward to the backward pass.
        gathered = self._gathered(self.root + self._kept_layers)
        final_norm = 4 * hidden_states  # Its float32 input, which counts twice, its result and its output.
        turn: Parts = {"weights": gathered, "gradients": earlier_gradients, "activations": saved + final_norm}
        logits = tensors.logit_bytes(self.setup, model, batch, training=True)
        prefetched = self.layer if self.head_unit and model.reshards else 0
        head: Parts = {"weights": self._gathered(self.head_unit + prefetched)}
        if model.chunked_head:
            has_several_blocks = batch.response_tokens > tensors.BACKWARD_BLOCK
            yield add(turn, head, {"gradients": head_gradient * has_several_blocks, "logits": logits})
        else:
            weights = self._gathered(self._root_beside_logits + self._kept_layers)
            yield {**turn, "weights": weights, "logits": logits}

        # The product that gives the head's gradient, and then that gradient's reduction.
        rows = min(batch.response_tokens, tensors.BACKWARD_BLOCK) if model.chunked_head else batch.tokens
        logit_gradient = 0 if model.is_critic else rows * shape.vocab * compute
        yield add(turn, head, {"gradients": head_gradient, "logits": logit_gradient})
        trained_head = 0 if model.lora_rank else self.head_unit
        yield add(turn, {"gradients": self._reducing(trained_head)})

        # A layer's backward pass: the last layer's, then the first's.
        layer_buffer = FLOAT32 * self.trainable_layer if model.fsdp2 else 0
        recomputed = layer_activations * model.checkpoints
        mlp_gradients = 2 * batch.tokens * shape.intermediate * compute  # Of the activation and of up.
        residual_gradients = 2 * hidden_states  # Coming into the layer, and going out.
        in_layer: Parts = {
            "weights": gathered + self._gathered(_LAYERS_IN_FLIGHT * self.layer) * model.reshards,
            "gradients": layer_buffer + head_gradient * bool(self.root),
            "activations": recomputed + mlp_gradients + residual_gradients,
        }
        # The buffer from which an untied head's gradient was reduced stays until the last layer's is.
        head_buffer = max(0, FLOAT32 * trained_head - layer_buffer)
        yield add(in_layer, {"gradients": earlier_gradients + head_buffer, "activations": saved})
        yield add(in_layer, {"gradients": gradients, "activations": saved / saving_layers})

        trained_embeddings = 0 if model.lora_rank else self.root or self.embedding
        yield {"gradients": gradients + self._reducing(trained_embeddings)}

        # AdamW's multi-tensor step holds one more copy of the second moment.
        yield {"gradients": gradient_shard, "optimizer": 0 if model.fused_optimizer else gradient_shard}

    def _reducing(self, parameters: float) -> float:
        """Return the bytes that the gradient of a unit of this size takes while FSDP reduces it."""
        whole_copy, shard = FLOAT32, FLOAT32 / self.model.shards
        gradient_then_its_shard = max(self.model.compute_bytes, shard)
        received_shard = shard if self.model.shards > 1 else 0
        return parameters * (whole_copy + gradient_then_its_shard + received_shard)

    @property
    def _sync_pins_weights(self) -> bool:
        """On one GPU, a sync leaves FSDP1's layers viewing the weights, so offloading frees nothing."""
        model = self.model
        return model is self.setup.actor and model.offloads_weights and not model.fsdp2 and model.shards == 1

    @property
    def _root_beside_logits(self) -> int:
        """Unchunked log-probs are taken after the model has returned, when FSDP2 has freed its root."""
        model = self.model
        return 0 if model.fsdp2 and model.reshards and not model.chunked_head else self.root

    @property
    def _kept_layers(self) -> int:
        return 0 if self.model.reshards else self.setup.shape.layers * self.layer

    def _gathered(self, parameters: float) -> float:
        model = self.model
        is_whole = model.shards == 1 and model.master_bytes == model.compute_bytes
        uses_the_shard_itself = is_whole and not (model.fsdp2 or model.streams_from_host)
        return 0 if uses_the_shard_itself else parameters * model.compute_bytes


def _host_bytes(setup: Setup, models: list[ShardedModel]) -> float:
    """Estimate one node's RAM: the processes, all that is offloaded, and whole models while they load."""
    gpus, actor = setup.hardware.per_node, models[0]
    loading_ranks = gpus if setup.shape.tied_embeddings else 1
    loading = actor.parameters * actor.model.master_bytes * loading_ranks
    offloaded = gpu.estimate_vllm(setup).weights if setup.actor.lora_rank else 0.0  # vLLM sleeps into RAM.
    for each in models:
        state = each.shard(each.parameters + ADAM_MOMENTS * each.trainable * bool(each.model.update))
        offloaded += state - sum(each.resting().values())
    return _HOST_PER_NODE + gpus * (_HOST_PER_GPU + offloaded) + loading
