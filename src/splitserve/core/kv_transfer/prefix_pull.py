"""Pulling a cached prefix from the peer that the router names, in place of computing it.

    ask how much it has -> queue for room -> claim, which pins its blocks -> pull -> release

Nothing is pinned while the sequence queues, so a pin lasts about as long as a copy, and two
instances never wait for each other's room. After any failure the tokens are computed here, and a
peer that was slow or silent is left alone for a while.
"""

from dataclasses import dataclass

from splitserve.core.commands import InstanceCommand, PeerLink, Send
from splitserve.core.costs.learner import CostLearner
from splitserve.core.kv_cache.hashing import last_hash
from splitserve.core.kv_transfer.loader import KVLoader, Load
from splitserve.core.kv_transfer.peer_store import PeerStore
from splitserve.core.kv_transfer.transfer import Failure, Transfer
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence, SequenceStatus
from splitserve.core.timeouts import Timeouts
from splitserve.core.ttl_cache import TTLCache
from splitserve.protocol import messages
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import Attempt

_LOOKUP_S = 0.25
_BACK_OFF_S = 10.0


@dataclass(slots=True)
class PrefixCounters:
    prefix_pulls: int = 0
    prefix_pulls_failed: int = 0
    prefix_tokens_pulled: int = 0


@dataclass(frozen=True, slots=True)
class _Lookup:
    sequence: Sequence
    source: InstanceInfo
    ends_at: float


class PrefixPulls:
    def __init__(
        self,
        scheduler: Scheduler,
        loader: KVLoader,
        peers: PeerStore,
        learner: CostLearner,
        commands: list[InstanceCommand],
    ) -> None:
        self.counters = PrefixCounters()
        self._scheduler, self._kv, self._loader = scheduler, scheduler.kv, loader
        self._peers, self._learner, self._commands = peers, learner, commands
        self._lookups: dict[Attempt, _Lookup] = {}
        self._avoided: TTLCache[int, None] = TTLCache(_BACK_OFF_S)  # by incarnation

    def look_up(self, sequence: Sequence, prefix: messages.PeerPrefix, now: float) -> None:
        """For a sequence that has just been queued."""
        source, size = prefix.source, self._kv.config.block_size
        most = self._kv.most_to_load(sequence)
        if most < size or source.incarnation in self._avoided:
            return
        # The lease needs a name of its own, since the peer may also decode this very attempt.
        name = Attempt(sequence.attempt.request, -1 - sequence.attempt.number)
        self._lookups[name] = _Lookup(sequence, source, now + _LOOKUP_S)
        sequence.lookups += 1
        hashes = self._kv.cache.hashes(sequence, most - most % size)
        start = min(prefix.tokens, most) // size * size
        tail = sequence.tokens[start:most] if self._kv.has_state else []
        self._commands.append(Send(source.address, messages.FindPrefix(name, hashes, start, tail)))

    def found(self, found: messages.PrefixFound, now: float) -> None:
        if found.attempt not in self._lookups:
            return
        lookup = self._end_lookup(found.attempt)
        sequence, tokens = lookup.sequence, found.tokens
        if sequence.status is not SequenceStatus.WAITING or sequence in self._loader.loads:
            return
        cached = max(sequence.likely_cached, self._kv.cached_tokens(sequence))
        if tokens - cached < self._kv.config.block_size:
            return
        costs = self._learner.costs_on(self._scheduler.threads)
        compute_s = costs.prompt_s(cached, tokens - cached) if costs else 0.0
        load = self._loader.open_prefix(sequence, self._peers, tokens)
        sequence.likely_cached = tokens
        pull = _PrefixPull(found.attempt, load, lookup.source, now, compute_s, self)
        self._peers.begin(pull, now)

    def ended(self, pull: Transfer, failure: Failure | None, now: float) -> None:
        sequence, counters = pull.sequence, self.counters
        if failure is None:
            counters.prefix_pulls += 1
            counters.prefix_tokens_pulled += max(0, pull.load.tokens - sequence.hit_tokens)
        else:
            counters.prefix_pulls_failed += 1
            sequence.likely_cached = self._kv.cached_tokens(sequence)
            if failure.reason != "missing":
                self._avoided.put(pull.source.incarnation, None, now)
        self._loader.end(pull.load, is_loaded=failure is None)

    def link_lost(self, link: PeerLink) -> None:
        for name in [name for name, each in self._lookups.items() if each.source.address == link]:
            self._end_lookup(name)

    def tick(self, now: float) -> None:
        self._avoided.forget_old(now)
        for name in [name for name, each in self._lookups.items() if each.ends_at <= now]:
            self._avoided.put(self._end_lookup(name).source.incarnation, None, now)

    def _end_lookup(self, name: Attempt) -> _Lookup:
        lookup = self._lookups.pop(name)
        lookup.sequence.lookups -= 1
        return lookup


class _PrefixPull(Transfer):
    def __init__(
        self,
        name: Attempt,
        load: Load,
        source: InstanceInfo,
        now: float,
        compute_s: float,
        pulls: PrefixPulls,
    ) -> None:
        super().__init__(name, load, source, now)
        self._compute_s, self._pulls = compute_s, pulls
        self._claimed_at: float | None = None

    def claim(self, token_s: float, now: float) -> messages.Claim | None:
        if self.sequence.status is SequenceStatus.WAITING:
            return None
        self._claimed_at = self._claimed_at or now
        prefix = messages.PrefixClaim(self.load.hashes, self.load.tokens)
        return messages.Claim(self.attempt, last_hash(self.load.hashes), prefix=prefix)

    def accept(self, offer: messages.Offer, now: float) -> None:
        return

    def overdue(self, timeouts: Timeouts, now: float) -> Failure | None:
        """Once it could have been computed."""
        limit_s = min(max(timeouts.pause_s, self._compute_s), timeouts.lease_s)
        if self._claimed_at is None or now - self._claimed_at < limit_s:
            return None
        return Failure("transfer", f"it took over {limit_s:g} s")

    def end(self, failure: Failure | None, now: float) -> None:
        self._pulls.ended(self, failure, now)
