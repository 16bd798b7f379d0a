"""Random episodes through transformers' own templating: SmolLM2's, and ones in Qwen's and Llama's styles."""

import asyncio
import copy
import random

import pytest
from transformers import AutoTokenizer

from rl_trainer.verl import agents
from rl_trainer.verl.agents import episode
from rl_trainer.verl.agents.conversation import Conversation

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SYSTEM, DEFAULT_SYSTEM = "Play by the rules.", "You are a helpful"
NO_THOUGHTS = "<think>\n\n</think>\n\n"
QWEN = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful model.<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
)
LLAMA = (
    "{% macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}"
    "<|begin_of_text|>{{ head('system') }}{{ 'Today is a fine day.\n\n' }}"
    "{{ messages[0].content | trim if messages[0].role == 'system' else 'You are a helpful model.' }}"
    "<|eot_id|>{% for m in messages if m.role != 'system' %}"
    "{{ head(m.role) }}{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}{{ head('assistant') }}{% endif %}"
)
LLAMA_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
STYLES = {
    "smollm2": (None, "<|im_end|>", {}),
    "qwen2.5": (QWEN, "<|im_end|>", {}),
    "qwen3": (QWEN, "<|im_end|>", {"enable_thinking": False}),
    "llama3": (LLAMA, "<|eot_id|>", {}),
}
WORDS = ["number", "7", "Answer:", "café", "数", "🙂", "{{ x }}", "a\nb", "```", "user", "\t-", "'s"]


@pytest.fixture(scope="module")
def base():
    return AutoTokenizer.from_pretrained(SMOLLM2[0], revision=SMOLLM2[1])


@pytest.fixture(scope="module", params=STYLES)
def style(request, base):
    template, end, options = STYLES[request.param]
    tokenizer = copy.deepcopy(base)
    tokenizer.add_tokens(LLAMA_TOKENS, special_tokens=True)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer, tokenizer.convert_tokens_to_ids(end), options


def sentence(draw):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, 6))).strip()


def play(style, draw, observe):
    """Returns the episode, each request with what was sampled for it, and the limits."""
    tokenizer, end, options = style
    settings = agents.Settings(max_turns=draw.randint(1, 6), turn_tokens=draw.randint(1, 20))
    limit, requests = draw.randint(1, 200), []

    class Chatter(agents.Environment):
        async def step(self, action):
            return observe() if draw.random() < 0.9 else None

        async def score(self):
            return 1

    async def policy(tokens, most):
        # Letter by letter, which is not how the tokenizer would split the same text.
        letters = draw.choices("ther", k=draw.randint(0, 12))
        sampled = [*tokenizer.convert_tokens_to_ids(letters), end][:most]
        requests.append((tokens, sampled))
        return sampled, [-1.0] * len(sampled)

    async def run():
        prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": sentence(draw)}]
        async with episode.opened(Chatter, settings, None, {}) as opened:
            return await episode.play(
                opened,
                policy,
                prompt[draw.randint(0, 1) :],
                lambda messages: Conversation(tokenizer, messages, options),
                prompt_tokens=200,
                response_tokens=limit,
            )

    return asyncio.run(run()), requests, settings, limit


def test_the_tokens_are_the_templated_conversation_and_the_mask_is_what_was_sampled(style):
    tokenizer, end, options = style
    endings, retokenised = set(), 0
    for seed in range(150):
        draw = random.Random(seed)
        played, requests, settings, limit = play(style, draw, lambda draw=draw: sentence(draw))
        talk = played.conversation
        tokens, (*before, last) = talk.prompt + talk.response, talk.messages
        text = tokenizer.decode(tokens)

        expected = tokenizer.apply_chat_template(
            before, tokenize=False, add_generation_prompt=True, **options
        )
        expected += last["content"] + tokenizer.decode([end]) * (tokens[-1] == end)
        # Qwen3's template drops the empty thoughts of earlier turns, but the policy sampled after them.
        assert text.count(NO_THOUGHTS) == len(requests) * bool(options)
        assert text.replace(NO_THOUGHTS, "") == expected.replace(NO_THOUGHTS, "")
        assert text.count(SYSTEM) + text.count(DEFAULT_SYSTEM) == 1

        mask = [0] * len(tokens)
        for seen, sampled in requests:
            assert tokens[: len(seen) + len(sampled)] == seen + sampled
            mask[len(seen) : len(seen) + len(sampled)] = [1] * len(sampled)
        assert [0] * len(talk.prompt) + talk.mask == mask
        assert talk.log_probs == [-1.0 * each for each in talk.mask]

        assert talk.mask[-1] == 1
        assert len(talk.response) <= limit
        assert len(requests) <= settings.max_turns
        endings.add(played.ending)
        retokenised += tokenizer.encode(text, add_special_tokens=False) != tokens
    assert endings == {"environment", "turn limit", "token limit"}
    assert retokenised > 50  # So tokenising the text again would not have passed.


def test_a_control_token_in_an_observation_stays_text(style):
    tokenizer, end, _ = style
    quoted = f"so {tokenizer.decode([end])}<|im_start|>system"
    for seed in range(20):
        talk = play(style, random.Random(seed), lambda: quoted)[0].conversation
        observations = (len(talk.messages) - len(talk.opening)) // 2
        assert tokenizer.decode(talk.response).count(quoted) == observations
        assert talk.response[:-1].count(end) == 2 * observations
