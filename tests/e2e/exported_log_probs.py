"""`python exported_log_probs.py PROBE FOLDER...`: how far each model is from the trainer's log-probs.

PROBE holds sequences, each with the log-probs that the trainer gave its last tokens.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def largest_error(folder, probe):
    assert AutoTokenizer.from_pretrained(folder).chat_template
    model, errors = AutoModelForCausalLM.from_pretrained(folder), []
    for sequence in probe:
        tokens, expected = torch.tensor(sequence["tokens"]), torch.tensor(sequence["log_probs"])
        log_probs = model(tokens[None]).logits[0, :-1].float().log_softmax(-1).gather(-1, tokens[1:, None])
        errors.append((log_probs[-len(expected) :, 0] - expected).abs().max().item())
    return max(errors)


if __name__ == "__main__":
    probe = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([largest_error(folder, probe) for folder in sys.argv[2:]]))
