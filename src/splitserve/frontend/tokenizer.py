"""Text and conversations to token ids. Safe to use from any thread."""

import inspect
from collections.abc import Mapping
from typing import Any

from splitserve.frontend.detokenizer import Vocabulary
from splitserve.frontend.prompts import PLAIN_CHAT, ChatOptions, Message, Prompt
from splitserve.spec.errors import InvalidRequestError

# Few texts have more characters a token than this, so few that fit are tokenised twice.
_CHARS_PER_TOKEN = 8
# Cutting a text can add a few tokens at the cut.
_CUT_SLACK_TOKENS = 256


class Tokenizer:
    """Wraps a transformers tokenizer that has a `tokenizers` back end."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        # A tokenizer.json may ask for these, and a prompt is never cut short in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend)
        self.eos_token_id: int | None = pretrained.eos_token_id
        self.size: int = self._backend.get_vocab_size()
        self.chat_template = _all_templates(pretrained.chat_template)
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_tokens = {token.content for token in added.values() if token.special}

    def encode(
        self, prompt: str | list[int], max_model_len: int, *, add_special_tokens: bool = True
    ) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(prompt)
        return self._encode(prompt, max_model_len, "prompt", add_special_tokens=add_special_tokens)

    def encode_chat(
        self, messages: list[Message], max_model_len: int, options: ChatOptions = PLAIN_CHAT
    ) -> Prompt:
        text, special = self._render(messages, options), options.add_special_tokens
        return self._encode(text, max_model_len, "messages", add_special_tokens=special)

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = True) -> str:
        # The batch call releases the GIL.
        [text] = self._backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)
        return str(text)

    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary lists it. Empty for an id that only pads the model's."""
        return self._backend.id_to_token(token_id) or ""

    def _render(self, messages: list[Message], options: ChatOptions) -> str:
        if not self.chat_template:
            raise InvalidRequestError(
                "this tokenizer has no chat template; send a plain prompt, or give one with "
                "--chat-template or --tokenizer",
                "messages",
            )
        if "developer" not in self.chat_template:  # some templates drop a role they don't know
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        variables = options.chat_template_kwargs or {}
        if variables:
            self._check_variables(variables)
        try:
            text: str = self._pretrained.apply_chat_template(
                messages,
                tools=options.tools or None,
                documents=options.documents or None,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"the chat template refused these messages: {error}", "messages"
            ) from None
        return text

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        """transformers would take these for its own arguments, and one replaces the template."""
        taken = inspect.signature(self._pretrained.apply_chat_template).parameters
        for name in variables:
            if name in taken or name in ("messages", "conversations"):
                message = f"chat_template_kwargs can't set {name!r}; leave it out"
                raise InvalidRequestError(message, "chat_template_kwargs")

    def _encode(self, text: str, limit: int, field: str, *, add_special_tokens: bool) -> Prompt:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"the text is not valid Unicode: character {error.start} is a lone surrogate", field
            ) from None
        # Trying ever longer beginnings bounds the work by the limit, whatever the text's size.
        enough = limit + _CUT_SLACK_TOKENS
        size = enough * _CHARS_PER_TOKEN
        while size < len(text):
            if len(self._token_ids(text[:size], add_special_tokens)) > enough:
                raise InvalidRequestError(
                    f"the prompt of {len(text)} characters is far over the limit of {limit} "
                    "tokens; shorten it",
                    field,
                )
            size *= 2
        return Prompt(self._token_ids(text, add_special_tokens), text, field)

    def _token_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, and this form of it skips the offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids


def _all_templates(template: str | Mapping[str, str] | None) -> str:
    """A tokenizer may keep a second template for tools."""
    return "\n".join(template.values()) if isinstance(template, Mapping) else template or ""
