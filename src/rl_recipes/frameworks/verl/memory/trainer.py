"""The estimate of what the training process holds.

A phase's peak is the fullest of a few moments, each of which is a sum of tensors that exist together.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from rl_recipes.estimates.usage import GIB, Part, Usage
from rl_recipes.frameworks.verl.memory import gpu, tensors
from rl_recipes.frameworks.verl.memory.setup import Setup, Trained, Work

Parts = Mapping[Part, float]

# Allowances for host RAM: Ray with verl's driver and agents, and for each GPU a worker and vLLM's process.
_HOST_PER_NODE, _HOST_PER_GPU = 12 * GIB, 6 * GIB


def usage(setup: Setup) -> Usage:
    models = [Sharded(setup, each) for each in (setup.actor, setup.critic, setup.reference) if each]
    actor, critic = models[0], models[1] if setup.critic else None

    def beside(model: Sharded, *, evaluated: list[Sharded]) -> Parts:
        """What the other models keep on the GPU."""
        others = [each for each in models if each is not model]
        left = sum(each.left_by_inference for each in others if each in evaluated or not each.model.update)
        return _sum({"weights": left}, *(each.resting() for each in others))

    phases = {
        "rollout": _sum(actor.after_sync(), beside(actor, evaluated=[])),
        "log-probs": _fullest(_sum(each.inference(), beside(each, evaluated=[actor])) for each in models),
        "actor update": _sum(actor.update(), beside(actor, evaluated=[])),
        "weight sync": _sum(actor.sync(), beside(actor, evaluated=[])),
    }
    if critic:
        phases["critic update"] = _sum(critic.update(), beside(critic, evaluated=[actor]))
    return gpu.usage(setup, "estimate", phases, engine(setup), host=_host(setup, models))


def engine(setup: Setup) -> gpu.Engine:
    shape, ranks, size = setup.shape, setup.rollout.tensor_parallel, setup.rollout.dtype
    keys = 2 * shape.layers * shape.head_dim
    heads = max(1, shape.kv_heads / ranks)  # With more ranks than heads, each rank holds a copy of one.
    copied = keys * shape.hidden * (heads - shape.kv_heads / ranks)
    return gpu.Engine((shape.parameters / ranks + copied) * size, keys * heads * size)


@dataclass(frozen=True)
class Sharded:
    """One model under FSDP, which gathers a unit at a time: each layer, and the embeddings at the root."""

    setup: Setup
    model: Trained

    @property
    def embedding(self) -> int:
        return self.setup.shape.vocab * self.setup.shape.hidden

    @property
    def embeddings(self) -> int:
        return self.embedding * (1 if self.setup.shape.tied_embeddings or self.model.is_critic else 2)

    @property
    def root(self) -> int:
        """Parameters that stay gathered through a pass. FSDP2 makes untied embeddings units of their own."""
        return 0 if self.model.fsdp2 and not self.setup.shape.tied_embeddings else self.embeddings

    @property
    def layer(self) -> int:
        frozen = sum(rows * columns for rows, columns in tensors.matrices(self.setup.shape).values())
        return frozen + tensors.adapter_parameters(self.setup.shape, self.model)

    @property
    def trainable_layer(self) -> int:
        return tensors.adapter_parameters(self.setup.shape, self.model) or self.layer

    @property
    def parameters(self) -> int:
        return self.setup.shape.layers * self.layer + self.embeddings

    @property
    def trainable(self) -> int:
        return self.setup.shape.layers * self.trainable_layer if self.model.lora_rank else self.parameters

    @property
    def left_by_inference(self) -> float:
        """FSDP1 frees its root only in a backward pass."""
        return 0 if self.model.fsdp2 else self._gathered(self.root)

    def shard(self, parameters: float) -> float:
        return parameters * self.model.master / self.model.shards

    def resting(self, *, weights: bool = False, optimizer: bool = False) -> Parts:
        """Between passes, or with what a pass loads from the host."""
        model = self.model
        if model.streams:
            return {}
        return {
            "weights": self.shard(self.parameters) * (weights or not model.offloads_weights),
            "optimizer": 2 * self.shard(self.trainable) * (optimizer or not model.offloads_optimizer),
        }

    def inference(self) -> Parts:
        model, shape, work = self.model, self.setup.shape, self.model.inference
        copies = (
            2 if model.fsdp2 and model.shards > 1 else 1
        )  # FSDP2 copies out of the buffer it gathers into.
        layers = copies if model.reshards else shape.layers
        logits = tensors.logits(self.setup, model, work, training=False)
        # An untied head's gathering buffer is freed only after the head has run.
        head = 0 if self.root or model.is_critic else copies * self.embedding
        first = logits if model.chunked_head else work.tokens * shape.vocab * model.compute
        moments: list[Parts] = [
            {
                "weights": self._gathered(self.root + layers * self.layer),
                "activations": work.tokens * tensors.inference_in_layer(shape, model),
            },
            {"weights": self._gathered(self._root_beside_logits + self._kept_layers), "logits": logits},
            {"weights": self._gathered(copies * (self.root or self.embedding))},
            {"weights": self._gathered(head + self._kept_layers), "logits": first * bool(head)},
            {"weights": self.shard(self.parameters) * self._sync_pins_weights + self._gathered(self.root)},
        ]
        return _sum(self.resting(weights=True), _fullest(moments))

    def update(self) -> Parts:
        assert self.model.update
        return _sum(
            self.resting(weights=True, optimizer=True), _fullest(self._update_moments(self.model.update))
        )

    def after_sync(self) -> Parts:
        return self.resting(weights=self._sync_pins_weights)

    def sync(self) -> Parts:
        """Sending the weights to vLLM, one gathered tensor at a time through a bucket."""
        model, rollout = self.model, self.setup.rollout
        gathered = model.master * (model.shards > 1)
        if model.lora_rank:
            summoned = 0 if model.fsdp2 else self.root if rollout.layered_summon else self.parameters
            reading, sending = float(summoned * gathered), 0.0
        elif model.fsdp2:
            on_host = model.streams or model.offloads_weights
            reading, sending = 0, self.embedding * gathered + self.shard(self.embedding) * on_host
        else:
            # FSDP1's state dict is a copy, cut from each gathered unit. Tied embeddings are in it twice.
            copy = self.shard(self.parameters + self.embedding * self.setup.shape.tied_embeddings)
            reading, sending = (
                copy + (self.root + self.embedding) * gathered,
                copy + self.embedding * gathered,
            )
        loaded = self.resting(weights=bool(model.lora_rank) or not model.fsdp2)
        return _fullest(
            [
                _sum(loaded, {"weights": reading}),
                _sum(self.after_sync(), {"weights": sending + rollout.bucket}),
            ]
        )

    def _update_moments(self, work: Work) -> Iterator[Parts]:
        model, shape, size = self.model, self.setup.shape, self.model.compute
        gradients = 0 if model.streams else self.shard(self.trainable)
        if model.defers_sync and work.accumulates:
            gradients = self.trainable * (4 if model.fsdp2 else size)
        earlier = gradients * work.accumulates
        head_gradient = 0 if model.lora_rank or model.is_critic else self.embedding * size

        per_layer = work.tokens * tensors.saved_by_layer(shape, model)
        hidden = work.tokens * shape.hidden * size
        kept_layers = min(2, shape.layers) if model.offloads_activations else shape.layers
        saved = kept_layers * (hidden if model.checkpoints else per_layer)

        # The head, at the turn from the forward to the backward pass.
        held = self._gathered(self.root + self._kept_layers)
        turn: Parts = {"weights": held, "gradients": earlier, "activations": saved + 4 * hidden}
        logits = tensors.logits(self.setup, model, work, training=True)
        # FSDP2 gathers an untied head, and prefetches the last layer while that runs.
        own_unit = 0 if self.root or model.is_critic else self.embedding
        head: Parts = {"weights": self._gathered(own_unit + self.layer * bool(own_unit) * model.reshards)}
        if model.chunked_head:
            is_summed = work.scored > tensors.BACKWARD_BLOCK  # The weight's gradient, over the blocks.
            yield _sum(turn, head, {"gradients": head_gradient * is_summed, "logits": logits})
        else:
            yield {
                **turn,
                "weights": self._gathered(self._root_beside_logits + self._kept_layers),
                "logits": logits,
            }
        # The product that gives the head's gradient, and then that gradient's reduction.
        rows = min(work.scored, tensors.BACKWARD_BLOCK) if model.chunked_head else work.tokens
        last = 0 if model.is_critic else rows * shape.vocab * size
        yield _sum(turn, head, {"gradients": head_gradient, "logits": last})
        head_reduced = 0 if model.lora_rank else own_unit
        yield _sum(turn, {"gradients": self._reducing(head_reduced)})

        # A layer's backward pass, with the next one prefetched: the last layer's, then the first's.
        reducing = 4 * self.trainable_layer if model.fsdp2 else 0
        working = per_layer * model.checkpoints + 2 * work.tokens * shape.intermediate * size + 2 * hidden
        in_layer: Parts = {
            "weights": held + self._gathered(2 * self.layer) * model.reshards,
            "gradients": reducing + head_gradient * bool(self.root),
            "activations": working,
        }
        # The buffer from which an untied head's gradient was reduced stays until the last layer's is.
        after_head = earlier + max(0, 4 * head_reduced - reducing)
        yield _sum(in_layer, {"gradients": after_head, "activations": saved})
        yield _sum(in_layer, {"gradients": gradients, "activations": saved / kept_layers})

        # The embeddings' gradient.
        unit = 0 if model.lora_rank else self.root or self.embedding
        yield {"gradients": gradients + self._reducing(unit)}

        # AdamW's multi-tensor step holds one more copy of the second moment.
        step = 0 if model.fused_optimizer or model.streams else self.shard(self.trainable)
        yield {"gradients": 0 if model.streams else self.shard(self.trainable), "optimizer": step}

    def _reducing(self, parameters: float) -> float:
        """A unit's gradient, with its float32 copy and the shard that the reduction makes of that."""
        shards = self.model.shards
        return parameters * (4 + max(self.model.compute, 4 / shards) + 4 / shards * (shards > 1))

    @property
    def _sync_pins_weights(self) -> bool:
        """On one GPU, a sync leaves FSDP1's layers viewing the weights. Offloading them then frees nothing,
        and the next pass loads a second copy.
        """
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
        is_the_shard = (
            not (model.fsdp2 or model.streams) and model.shards == 1 and model.master == model.compute
        )
        return 0 if is_the_shard else parameters * model.compute


def _host(setup: Setup, models: list[Sharded]) -> float:
    """While loading, one rank holds a whole model; every rank does if the embeddings are tied."""
    gpus, actor = setup.hardware.per_node, models[0]
    loading = actor.parameters * actor.model.master * (gpus if setup.shape.tied_embeddings else 1)
    offloaded = engine(setup).weights if setup.actor.lora_rank else 0.0  # With LoRA, vLLM sleeps into RAM.
    for each in models:
        state = each.shard(each.parameters + 2 * each.trainable * bool(each.model.update))
        offloaded += state - sum(each.resting().values())
    return _HOST_PER_NODE + gpus * (_HOST_PER_GPU + offloaded) + loading


def _sum(*terms: Parts) -> Parts:
    total: Counter[Part] = Counter()
    for term in terms:
        total.update(term)
    return total


def _fullest(moments: Iterable[Parts]) -> Parts:
    return max(moments, key=lambda parts: sum(parts.values()))
