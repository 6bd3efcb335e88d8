"""Speculative decoding, for the steps that only decode.

    drafted, from text here or by the last step's rank -> added to the stream's chunk, with a row of
    logits each -> sampled -> kept up to the first that differs from its sample

A token's noise depends on its position alone, so the tokens are those of one step at a time.
A rejected token's KV lies past `computed`, where nothing publishes it and the next step writes over
it. A recurrent state can't be written over, so the chunk saves it before the drafts. After a
rejection the stream goes on from that copy, and its next chunk *replays* the accepted tokens.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.config.cache import CacheConfig
from splitserve.config.scheduler import SchedulerConfig
from splitserve.config.slo import MEAN_GAP
from splitserve.config.speculation import SpeculationConfig
from splitserve.core.sequence import Sequence
from splitserve.core.speculation.acceptance import MODEL_KINDS, Acceptance, Draft
from splitserve.core.speculation.lengths import DecodeStep, choose_lengths
from splitserve.core.speculation.suffix import RecentAnswers, SuffixMatch
from splitserve.protocol.step import Proposal, ProposalOrder
from splitserve.protocol.step_costs import LearnedCosts

# Looking for drafts may take this share of the steps' time, at these costs.
_SEARCH_SHARE = 0.005
_SEARCH_STREAM_S = 10e-6
_SEARCH_TOKEN_S = 1e-9
_SAVED_STEPS = 8  # whose share may be spent at once

_HOST_S = 0.0005  # that a device stands idle between two steps, if it does not run ahead
_PROBE_EVERY = 16  # tokens, a stream asks for a proposal that seems not to pay
_MOST_PROPOSED = 8  # by a draft model, which takes a step for each
_GAIN = 0.1
_SURE = 0.8  # a match that is this likely to go on needs no draft model


class Extension(NamedTuple):
    """What one stream adds to its chunk."""

    sequence: Sequence
    drafts: list[int]
    order: ProposalOrder | None


@dataclass(slots=True)
class _Stream:
    acceptance: Acceptance
    match: SuffixMatch = field(default_factory=SuffixMatch)
    drafts: list[Draft] = field(default_factory=list)  # from each source, until it is checked
    matched_at: int = 0  # its length when it was last matched
    extended_at: int = -_PROBE_EVERY
    # Recent means.
    step_tokens: float = 1.5
    forced_tokens: float = 1.0


class Speculator:
    def __init__(
        self, config: SpeculationConfig, limits: SchedulerConfig, cache: CacheConfig
    ) -> None:
        self._has_draft_model = config.draft_model is not None
        self._draft_step_s = 0.0
        self._most, self._runs_ahead = config.num_speculative_tokens, limits.async_scheduling
        self._gap_s = MEAN_GAP * config.tpot_s / limits.pipeline_stages
        self._reads_text = config.reads_text
        self._shares_answers = config.reads_text and cache.enable_prefix_caching
        self._costs: LearnedCosts | None = None
        self._streams: dict[Sequence, _Stream] = {}
        self._acceptance, self._answers = Acceptance(), RecentAnswers()
        self._search_s, self._turn = 0.0, 0

    def prepare(self, costs: LearnedCosts | None) -> None:
        self._costs = costs

    def choose(self, streams: list[Sequence], budget: int, running: int) -> list[Extension]:
        """For a step of these streams, of so many `running`, with room for `budget` more tokens."""
        budget -= len(streams) * self._has_draft_model  # it takes each new token too
        if (costs := self._costs) is None or budget <= 0:
            return []
        seconds = max(costs.step_s(len(streams), sum([each.scheduled for each in streams])), 1e-6)
        # No stream is made to miss the TPOT by another's drafts.
        is_bound = running > 1 and seconds < self._gap_s
        limit_s = self._gap_s if is_bound else math.inf
        step = DecodeStep(costs, len(streams), seconds, limit_s, _HOST_S * self._runs_ahead)
        if step.least_chance >= 1:
            return []
        streams = [each for each in streams if not (each.is_migrating or each.snapshots_due)]
        if self._reads_text:
            self._match(streams, seconds)
        drafts = [self._best_draft(each) for each in streams]
        contexts = [len(each.tokens) for each in streams]
        lengths = choose_lengths(step, [chances for _, chances in drafts], contexts, budget)
        extensions = []
        for sequence, (token_ids, chances), length in zip(streams, drafts, lengths, strict=True):
            order = self._order(sequence, step, is_sure=length > 0 and chances[length - 1] > _SURE)
            if length or order:
                extensions.append(Extension(sequence, token_ids[:length], order))
        return extensions

    def step_done(self, sequence: Sequence, accepted: int, proposal: Proposal | None) -> None:
        """Of a chunk that was extended. The sequence has yet to append its sampled token."""
        stream = self._stream(sequence)
        stream.extended_at = len(sequence.tokens)
        stream.step_tokens += (accepted + 1 - stream.step_tokens) * _GAIN
        forced = len(proposal.token_ids) if proposal and not proposal.confidence else 0
        stream.forced_tokens += (forced - stream.forced_tokens) * _GAIN
        if proposal:
            stream.drafts.append(Draft.proposed(len(sequence.tokens) + 1, proposal))
        if proposal and proposal.steps:
            step_s, gain = proposal.seconds / proposal.steps, _GAIN if self._draft_step_s else 1
            self._draft_step_s += (step_s - self._draft_step_s) * gain

    def forget(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)
        if self._shares_answers and sequence.generated > 1:
            answer = sequence.tokens[len(sequence.request.prompt) :]
            self._answers.add(sequence.request.cache_salt, answer)

    def _stream(self, sequence: Sequence) -> _Stream:
        if (stream := self._streams.get(sequence)) is None:
            stream = self._streams[sequence] = _Stream(Acceptance(self._acceptance))
        return stream

    def _match(self, streams: list[Sequence], step_s: float) -> None:
        """A match is followed at every step. The searches take turns, as far as time allows."""
        share_s = _SEARCH_SHARE * step_s
        self._search_s = min(self._search_s + share_s, _SAVED_STEPS * share_s)
        first = self._turn % max(1, len(streams))
        for sequence in streams[first:] + streams[:first]:
            stream, known = self._stream(sequence), len(sequence.tokens)
            match, may_search = stream.match, self._search_s > 0
            if stream.matched_at == known or not (may_search or match.length):
                continue
            stream.matched_at = known
            match.follow(sequence.tokens)
            if may_search and not match.is_long:
                match.search(answers := self._answers.of(sequence.request.cache_salt))
                self._search_s -= _SEARCH_STREAM_S + _SEARCH_TOKEN_S * (known + len(answers))
                self._turn += 1
            if token_ids := match.continuation(min(self._most, 4 * match.length)):
                stream.drafts.append(Draft.matched(known, token_ids, match.length))

    def _best_draft(self, sequence: Sequence) -> tuple[list[int], list[float]]:
        """Its tokens and their chances. A request's last token is never drafted, but sampled."""
        stream, known = self._stream(sequence), len(sequence.tokens)
        if not stream.drafts:
            return [], []
        for draft in stream.drafts:
            stream.acceptance.learn(draft, sequence.tokens)
        stream.drafts = [each for each in stream.drafts if each.position == known]
        scored = [(each.token_ids, stream.acceptance.chances(each)) for each in stream.drafts]
        token_ids, chances = max(scored, key=lambda each: sum(each[1]), default=([], []))
        stops, most = sequence.request.stop_token_ids, min(self._most, sequence.tokens_left - 1)
        end = next((index for index, each in enumerate(token_ids) if each in stops), most)
        return token_ids, chances[: min(end, most)]

    def _order(self, sequence: Sequence, step: DecodeStep, is_sure: bool) -> ProposalOrder | None:
        """What to ask of the rank that samples, for the next step."""
        has_grammar = sequence.request.grammar is not None
        if not (has_grammar or self._has_draft_model):
            return None
        stream = self._streams[sequence]
        is_probe = len(sequence.tokens) >= stream.extended_at + _PROBE_EVERY
        if not self._has_draft_model:
            pays = stream.forced_tokens * step.seconds >= step.streams * step.fixed_s
            return ProposalOrder(self._most) if pays or is_probe else None
        rates = [stream.acceptance.rates[kind] for kind in MODEL_KINDS]
        token_s = self._draft_step_s + step.streams * step.token_s(0, len(sequence.tokens))
        seconds = step.seconds + token_s * stream.step_tokens
        least = stream.step_tokens * token_s / seconds / max(sum(rates) / len(rates), 1e-3)
        pays = least < 1 and step.streams * step.fixed_s < step.seconds
        steps = 0 if is_sure else min(self._most, _MOST_PROPOSED) if pays else int(is_probe)
        return ProposalOrder(self._most, steps, least, rates) if steps or has_grammar else None
