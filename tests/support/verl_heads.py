"""verl's engine against transformers' own model and a plain log-softmax. For tests in a verl environment."""

import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from verl.utils import tensordict_utils

from support.verl_engines import batch, sequences

EPISODES = [(4, [1, 1, 1, 1, 1]), (1, [1]), (3, [1, 1, 0, 0, 0, 1, 1, 0, 1, 1]), (3, [0, 0])]
"""Each is a prompt's length and its response's loss mask, which is 0 for a tool's or a user's turn."""


def assert_plain(engine, episodes_of_ranks=(EPISODES,), *, temperature=1.0, entropy=0.3, tolerance=2e-4):
    """Log-probs, entropy and each parameter's gradient. `entropy` is its weight in the loss, or None."""
    plain = _plain_copy(engine)
    expected = [_plain_scores(plain, episodes, temperature, entropy) for episodes in episodes_of_ranks]
    own = engine.get_data_parallel_rank()
    episodes = episodes_of_ranks[own]
    close = {"atol": tolerance, "rtol": tolerance}
    with engine.eval_mode():
        output = engine.infer_batch(batch_of(engine, episodes, temperature, entropy))["model_output"]
    assert_close(_counted(output, episodes), expected[own], **close)
    if engine.engine_config.forward_only:
        return

    (sum(_loss(each, entropy) for each in expected) / len(expected)).backward()
    wanted = {name: each.grad for name, each in plain.named_parameters() if each.requires_grad}
    assert all(gradient.any() for gradient in wanted.values())
    with engine.train_mode():
        backward(engine, episodes, temperature, entropy)
        for name, gradient in (found := _whole(engine, gradients=True)).items():
            assert (gradient - wanted[name]).norm() <= tolerance * wanted[name].norm() + 1e-5, name
    assert found.keys() == wanted.keys()


def backward(engine, episodes, temperature, entropy):
    """In two halves, so that the second micro-batch meets the first's gradients."""
    for _ in range(2):
        engine.forward_backward_batch(
            batch_of(engine, episodes, temperature, entropy),
            lambda model_output, **_: (_loss(_counted(model_output, episodes), entropy) / 2, {}),
        )


def batch_of(engine, episodes, temperature=1.0, entropy=None):
    data = batch(engine, _tokens(episodes))
    masks = [torch.tensor(mask) for _, mask in episodes]
    data["loss_mask"] = torch.nested.as_nested_tensor(masks, layout=torch.jagged)
    tensordict_utils.assign_non_tensor(data, temperature=temperature, calculate_entropy=entropy is not None)
    return data


def _tokens(episodes):
    return sequences(*(prompt + len(mask) for prompt, mask in episodes))


def _counted(output, episodes):
    def of_row(row, prompt, mask):
        return row[prompt - 1 : -1][torch.tensor(mask).bool()].float()

    return {
        name: torch.cat([of_row(row, *episode) for row, episode in zip(rows.unbind(), episodes, strict=True)])
        for name, rows in output.items()
    }


def _loss(scores, entropy):
    weights = torch.arange(len(scores["log_probs"])).cos()  # So that no two tokens can stand for each other.
    loss = weights @ scores["log_probs"]
    return loss + entropy * weights.flip(0) @ scores["entropy"] if entropy else loss


def _plain_scores(model, episodes, temperature, entropy):
    output = {"log_probs": [], "entropy": []}
    for tokens in _tokens(episodes):
        log_p = (model(input_ids=tokens[None]).logits[0] / temperature).log_softmax(-1)
        output["log_probs"].append(log_p.gather(1, tokens.roll(-1)[:, None])[:, 0])
        output["entropy"].append(-(log_p.exp() * log_p).sum(-1))
    names = ["log_probs"] if entropy is None else list(output)
    nested = {name: torch.nested.as_nested_tensor(output[name], layout=torch.jagged) for name in names}
    return _counted(nested, episodes)


def _plain_copy(engine):
    config = engine.model_config
    model = AutoModelForCausalLM.from_pretrained(config.local_path, attn_implementation="eager")
    if config.lora_rank:
        adapter = LoraConfig(
            r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=config.target_modules
        )
        model = get_peft_model(model, adapter)
        with torch.no_grad():
            for name, weight in engine.module.named_parameters():
                if "lora_B" in name:  # At zero, it would leave the other half without a gradient.
                    torch.nn.init.normal_(getattr(weight, "_local_tensor", weight), std=0.05)
        model.load_state_dict(_whole(engine), strict=False)
    return model


def _whole(engine, *, gradients=False):
    def tensors():
        named = engine.module.named_parameters()
        chosen = {name: each.grad if gradients else each.detach() for name, each in named}
        return {name: each for name, each in chosen.items() if each is not None}

    if isinstance(engine.module, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(engine.module, with_grads=gradients):
            return {name: each.clone() for name, each in tensors().items()}
    return {name: each.full_tensor() for name, each in tensors().items()}
