"""A small training job: its tokenizer, prompts and reward, and the verdict on its weight sync."""

import json
import random
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_trainer.doctor import Check, judged

MODEL = "inputs/model"
ROWS = "inputs/train.jsonl"
SYNCS = {"weights": "weight sync, all weights", "lora": "weight sync, LoRA"}

# verl insists that a Qwen model's tokenizer has this end token, and a newline of one token.
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_LEAST_MOVE = 0.02
_MOVE_PER_MISMATCH = 20
"""Rounding to bfloat16 parts two engines by a KL of about 0.0001, and a lost update by the whole move."""


def write_inputs(fields: Mapping[str, Any], rows: int) -> None:
    """Write the tokenizer, the config.json with these `fields`, and the prompts, but no weights."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = Path(MODEL)
    folder.mkdir(parents=True, exist_ok=True)
    # A token for each byte, and then numbers up to the model's size: vLLM samples only the tokenizer's ids.
    words = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += map(str, range(len(words), fields["vocab_size"]))
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE, **_SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = {f"{name}_id": words.index(_SPECIAL[name]) for name in ("pad_token", "bos_token", "eos_token")}
    # At this scale the logits differ by about 1, so that an update shows in the log-probs.
    scale = {"initializer_range": fields["hidden_size"] ** -0.5}
    (folder / "config.json").write_text(json.dumps({**fields, **ids, **scale}))

    draw = random.Random(0)
    with Path(ROWS).open("w") as file:
        for _ in range(rows):
            prompt = "".join(draw.sample(string.ascii_letters, draw.randint(2, 6)))
            row = {"prompt": [{"role": "user", "content": prompt}], "data_source": "doctor"}
            print(json.dumps(row | {"reward_model": {"ground_truth": "even"}}), file=file)


def compute_score(solution_str: str, **_: Any) -> float:
    """Return the share of even digits, which differs between any two random responses."""
    return sum(character in "02468" for character in solution_str) / max(len(solution_str), 1)


def judge_sync(kind: str, mismatches: Sequence[float], moved: float) -> Check:
    """Judge whether the rollout engine kept up with training. Each figure is a KL divergence per token.

    `mismatches` are of the rollout from the trainer at each step, and `moved` of the trained model from its
    start.
    """
    figure = f"Training moved the policy by a KL of {moved:.2g}"
    if not moved >= _LEAST_MOVE:
        fix = "The optimizer changes next to nothing. Check its settings, and the weights' dtype."
        return Check(SYNCS[kind], "failed", f"{figure}, too little to show a lost update.", fix)
    return judged(
        SYNCS[kind],
        all(mismatch * _MOVE_PER_MISMATCH <= moved for mismatch in mismatches),
        f"{figure}, and the rollout engine differs from the trainer by up to {max(mismatches):.1g}.",
        "Responses would come from other weights than those in training. Go back to the recipe's own "
        "rollout settings and image, and change one at a time.",
    )
