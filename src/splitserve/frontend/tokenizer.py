"""Text and conversations to token ids. Safe to use from any thread."""

from typing import Any

from splitserve.frontend.detokenizer import Vocabulary
from splitserve.frontend.prompts import Message, Prompt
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

    def encode(self, prompt: str | list[int], max_model_len: int) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(prompt)
        return self._encode(prompt, max_model_len, "prompt", add_special_tokens=True)

    def encode_chat(self, messages: list[Message], max_model_len: int) -> Prompt:
        # The template writes the special tokens itself. Adding them again would double the BOS.
        text = self._render(messages)
        return self._encode(text, max_model_len, "messages", add_special_tokens=False)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=True)
        return text

    def _render(self, messages: list[Message]) -> str:
        if not self._pretrained.chat_template:
            raise InvalidRequestError(
                "this tokenizer has no chat template; send a plain prompt, or name a tokenizer "
                "that has one with --tokenizer",
                "messages",
            )
        try:
            text: str = self._pretrained.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"the chat template refused these messages: {error}", "messages"
            ) from None
        return text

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
