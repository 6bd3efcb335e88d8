"""Encoding a text in which control tokens count as such only at given offsets."""

import functools
import secrets
from collections.abc import Collection, Iterable, Mapping

from tokenizers import AddedToken, Tokenizer

# Where each token that counts begins in a text, in order.
TokenOffsets = Mapping[int, str]


class ControlTokens:
    """The tokens that give a conversation its structure. Safe to use from any thread."""

    def __init__(self, backend: Tokenizer, tokens: Collection[str]) -> None:
        self._backend = backend
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self._ids = {t.content: id for id, t in self._added.items() if t.content in tokens}
        self._id_set = frozenset(self._ids.values())
        self._lengths = sorted(set(map(len, self._ids)), reverse=True)
        self._unknown = getattr(backend.model, "unk_token", None)
        # Whether such a token is found depends on the text around it.
        self._always_found = not any(
            token.single_word or (token.normalized and backend.normalizer is not None)
            for token in map(self._added.__getitem__, self._id_set)
        )
        self._prefix = f"\ufdd0{secrets.token_hex(16)}"

    def offsets(self, pieces: Iterable[str]) -> TokenOffsets:
        """The tokens that begin each piece but the first, in the text that the pieces join to."""
        offsets, start = {}, 0
        for index, piece in enumerate(pieces):
            for length in self._lengths if index else ():
                if (token := piece[:length]) in self._ids:
                    offsets[start] = token
                    break
            start += len(piece)
        return offsets

    def confine(
        self, text: str, token_ids: list[int], offsets: TokenOffsets, *, add_special_tokens: bool
    ) -> list[int]:
        """`token_ids`, the usual encoding of `text`, unless it has a control token elsewhere."""
        found = list(filter(self._id_set.__contains__, token_ids))
        if self._always_found and found == [self._ids[token] for token in offsets.values()]:
            return token_ids
        if not self._has_stray_token(text, offsets):
            return token_ids
        return self._encode(text, offsets, add_special_tokens)

    def _has_stray_token(self, text: str, offsets: TokenOffsets) -> bool:
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._id_set:
                token = self._added[token_id].content
                at = text.find(token, start, end)  # it may have taken in the spaces around it
                is_unknown_character = token == self._unknown and at < 0
                if offsets.get(at) != token and not is_unknown_character:
                    return True
        return False

    def _encode(self, text: str, offsets: TokenOffsets, add_special_tokens: bool) -> list[int]:
        """In one call, so that prefix spaces and stripped spaces come out as they usually do."""
        renamed, original_ids = self._renamed
        cuts = zip([0, *offsets], [*offsets, None], strict=True)
        prefixed = self._prefix.join(text[start:end] for start, end in cuts)
        [encoding] = renamed.encode_batch_fast([prefixed], add_special_tokens=add_special_tokens)
        token_ids: list[int] = []
        for token_id, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_added:  # by the post-processor, which knows the original ids
                token_ids.append(token_id)
            elif token_id in original_ids:
                token_ids.append(original_ids[token_id])
            elif token_id in self._id_set and self._added[token_id].content != self._unknown:
                # Some vocabularies can reach a control token by merging ordinary ones.
                for character in self._added[token_id].content:
                    token_ids += (token.id for token in renamed.model.tokenize(character))
            else:
                token_ids.append(token_id)
        return token_ids

    @functools.cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows a control token only after `_prefix`, and its added tokens' ids.

        It shares the vocabulary, and so costs little time or memory.
        """
        renamed = Tokenizer(self._backend.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(renamed, step, getattr(self._backend, step))
        tokens = dict(self._added)
        for token_id in self._id_set:
            token = tokens[token_id]
            tokens[token_id] = AddedToken(
                self._prefix + token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
        renamed.add_tokens(list(tokens.values()))
        new_ids = {t.content: id for id, t in renamed.get_added_tokens_decoder().items()}
        return renamed, {new_ids[token.content]: id for id, token in tokens.items()}
