"""A conversation as the tokens that the policy saw and sampled.

It only ever grows. Rendering the whole of it again at each turn would tokenise the sampled text anew, which
need not give the sampled tokens, and some templates rewrite earlier turns.
"""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]

_ASSISTANT_MARK, _USER_MARK = "\ue000said\ue000", "\ue000heard\ue000"
"""Stand-ins for a turn's text. The character is from Unicode's private area, so no template has it."""


class Conversation:
    def __init__(self, tokenizer: Any, messages: Sequence[Message], options: Mapping[str, Any]) -> None:
        """Start from the prompt's `messages`. `options` are passed to the chat template."""
        self.tokenizer, self.options = tokenizer, options
        self.opening = list(messages)
        self.messages = list(messages)
        self.prompt = self._encode(self._render(messages))
        self.response: list[int] = []
        self.mask: list[int] = []
        """1 for each token of the response that the policy sampled."""
        self.log_probs: list[float] = []

    def add_sampled(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None) -> str:
        """Add the policy's turn, and return its text."""
        self.response += tokens
        self.mask += [1] * len(tokens)
        self.log_probs += log_probs or [0.0] * len(tokens)
        text: str = self.tokenizer.decode(tokens, skip_special_tokens=True)
        self.messages.append({"role": "assistant", "content": text})
        return text

    def add_observation(self, text: str, limit: int) -> bool:
        """Add the user's turn, unless that would leave the policy no token within the response's `limit`."""
        tokens = self._tokens_between_turns(text)
        if tokens[:1] == self.response[-1:] and self._is_special(tokens[0]):
            del tokens[0]  # The policy ended its turn itself.
        if len(self.response) + len(tokens) >= limit:
            return False
        self.response += tokens
        self.mask += [0] * len(tokens)
        self.log_probs += [0.0] * len(tokens)
        self.messages.append({"role": "user", "content": text})
        return True

    def _tokens_between_turns(self, text: str) -> list[int]:
        """Return the tokens that the template puts between two of the policy's turns, around `text`."""

        def after_the_policy(content: str) -> str:
            turns = [{"role": "assistant", "content": _ASSISTANT_MARK}, {"role": "user", "content": content}]
            _, found, rest = self._render([*self.opening, *turns]).partition(_ASSISTANT_MARK)
            if not found:
                raise ValueError("The model's chat template leaves out the assistant's earlier turns.")
            return rest

        special = (each.content for each in self.tokenizer.added_tokens_decoder.values() if each.special)
        if not any(token in text for token in special):
            return self._encode(after_the_policy(text))
        # An observation can quote a control token, as when a command prints one. That stays text.
        before, _, after = after_the_policy(_USER_MARK).partition(_USER_MARK)
        return self._encode(before) + self._encode(text, split_special_tokens=True) + self._encode(after)

    def _is_special(self, token: int) -> bool:
        return bool(getattr(self.tokenizer.added_tokens_decoder.get(token), "special", False))

    def _render(self, messages: Sequence[Message]) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True, **self.options
        )

    def _encode(self, text: str, **options: Any) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, **options))
