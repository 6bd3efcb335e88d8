"""Continuous batching: each step closes some of the gap between known and computed tokens.

Sequences are admitted in the queue's order, with room for all their known tokens, so only decoding
can run out of blocks. Then the youngest of the least urgent gives way, to swap if it fits there,
and rejoins the queue. A client that holds more than its fair share gives way first, also to those
that wait. A block that a step in flight may touch is not released until that step is done.

With a slo, prompts that can still be on time go before those that can't, and a step gives
prompts only the time that the slo allows. Neither applies to a sequence that is overdue.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.kv_cache.swap import SwapSlots
from splitserve.core.scheduler.delay_bound import DelayBound
from splitserve.core.scheduler.fair_share import FairShares, Room
from splitserve.core.scheduler.request_queue import RequestQueue
from splitserve.core.scheduler.sequence import DeadlineClass, Sequence, SequenceStatus
from splitserve.core.scheduler.slo import PrefillBudget, SLOScheduler
from splitserve.core.timeouts import Limits
from splitserve.protocol.request import TokenLogprobs
from splitserve.protocol.step import Pick, StepPlan

_PRIORITY_AND_AGE = attrgetter("priority", "id")


@dataclass(slots=True)
class Counters:
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    tokens_generated: int = 0
    preemptions: int = 0


@dataclass(slots=True)
class _Step:
    number: int
    plan: StepPlan
    budget: int
    context: int = 0  # known tokens of its sequences
    sequences: list[Sequence] = field(default_factory=list)  # one for each chunk
    releases: list[int] = field(default_factory=list)
    allowance: PrefillBudget | None = None
    short_of_blocks: bool = False
    draining: set[Sequence] = field(default_factory=set)  # left out, to be preempted once idle


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        assert limits.stages == 1 or not limits.look_ahead
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.swap = SwapSlots(limits.swap_blocks)
        self.counters = Counters()
        self.queue = RequestQueue()
        self.delays = DelayBound(self.queue, limits.max_num_batched_tokens)
        self.importing: set[Sequence] = set()
        self.running: list[Sequence] = []  # by priority, and then oldest first
        self.tapers = False  # the link is slow, so a hand-off's last chunks are made shorter
        self.slo: SLOScheduler | None = None
        self.threads = 0  # for the next step; 0: the ranks' own
        self.leased: Callable[[], list[Sequence]] = list  # finished prompts that still hold blocks
        self.to_revoke: list[Sequence] = []  # of those, the ones that must give way
        self._is_short_of_room = False
        self._admitted: list[Sequence] = []
        self._in_flight: deque[_Step] = deque()
        self.steps_done = 0

    @property
    def waiting(self) -> list[Sequence]:
        return self.queue.waiting

    @property
    def is_jammed(self) -> bool:
        """Work waits, and nothing here will make room for it."""
        return bool(self.queue) and not (self.running or self.importing or self._in_flight)

    @property
    def oldest_step(self) -> StepPlan | None:
        return self._in_flight[0].plan if self._in_flight else None

    @property
    def _free_slots(self) -> int:
        return self.limits.max_num_seqs - len(self.running) - len(self.importing)

    def add(self, sequence: Sequence) -> None:
        sequence.state = SequenceStatus.WAITING
        if sequence.standing is DeadlineClass.ON_TIME and not sequence.is_scoring:
            cached = self.pool.find(sequence.hashes(len(sequence.tokens) - 1, self.limits))
            sequence.likely_cached = len(cached) * self.limits.block_size
        self.delays.arrived(sequence)
        # A choice that has waited for its prompt takes it before the pool can reuse it.
        self.queue.add(sequence, has_had_turn=sequence.follows)

    def remove(self, sequence: Sequence) -> None:
        self._detach(sequence)
        sequence.state = SequenceStatus.ENDED

    def finish_import(self, sequence: Sequence, computed: int) -> None:
        self.importing.remove(sequence)
        sequence.imports = False
        sequence.computed = sequence.scheduled = computed
        sequence.state = SequenceStatus.RUNNING
        insort(self.running, sequence, key=_PRIORITY_AND_AGE)
        self._publish(sequence)

    def abandon_import(self, sequence: Sequence) -> None:
        """Compute it here instead. It has waited already, so it goes first."""
        self._detach(sequence)
        sequence.imports = False
        sequence.cached_tokens = None
        self._requeue(sequence)

    def take_admitted(self) -> list[Sequence]:
        """Sequences that have been given blocks for the first time since the last call."""
        admitted, self._admitted = self._admitted, []
        return admitted

    def admit_imports(self) -> None:
        """An import needs no step, so it does not wait for one."""
        for sequence in self.queue.order:
            if sequence.state is SequenceStatus.WAITING and not (
                sequence.imports and not self._is_held(sequence) and self._admit(sequence)
            ):
                break

    def plan(self) -> StepPlan | None:
        if len(self._in_flight) >= self.limits.max_steps_in_flight:
            return None
        plan = StepPlan([], [], [], [], self.threads)
        step = _Step(
            self.steps_done + len(self._in_flight), plan, self.limits.max_num_batched_tokens
        )
        self._in_flight.append(step)
        spare = len(self.running) + len(self.importing)
        self.queue.check_fit(Room(self._free_slots, self.pool.free - spare, self.limits))
        if self.delays.mark_overdue(self.running):
            self.running.sort(key=_PRIORITY_AND_AGE)
        if self.queue and (self._is_short_of_room or not self._free_slots):
            self._share_room(step)
        look_ahead = self.limits.look_ahead
        gaps = [sequence.gap(look_ahead) for sequence in self.running]
        decoding = [each for each, gap in zip(self.running, gaps, strict=True) if gap == 1]
        # Decoding comes first, shared between the steps that a pipeline keeps in flight.
        share = -(-(len(decoding) + gaps.count(0)) // self.limits.stages)
        self._schedule_streams(decoding[:share], step)
        self._schedule_queue(step)
        if step.plan.chunks or step.plan.swap_out:
            return step.plan
        self._in_flight.pop()
        return None

    def finish_step(self, sampled: list[Pick]) -> list[tuple[Sequence, Pick | None]]:
        """The live sequences that the oldest step advanced, each with what it drew, if anything."""
        step = self._in_flight.popleft()
        self.steps_done += 1
        self.pool.release(step.releases)
        draws, size = iter(sampled), self.limits.block_size
        advanced: dict[Sequence, Pick | None] = {}
        for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True):
            pick = next(draws) if chunk.draw else None
            if sequence.state is not SequenceStatus.RUNNING:
                continue
            sequence.computed = chunk.start + len(chunk.token_ids)
            # To a choice that follows, the prompt's last token is just its first step of decoding.
            if (prompt_left := len(sequence.request.prompt) - sequence.follows - chunk.start) > 0:
                self.counters.prompt_tokens_computed += min(prompt_left, len(chunk.token_ids))
            if chunk.draw and chunk.draw.given is None:
                sequence.draws_in_flight -= 1
                self.counters.tokens_generated += 1
            elif isinstance(pick, TokenLogprobs):
                sequence.prompt_scores.append(pick)
                pick = None
            if sequence.computed >= (sequence.published + 1) * size or prompt_left >= 0:
                self._publish(sequence)
            if advanced.get(sequence) is None:  # or an earlier chunk has failed
                advanced[sequence] = pick
        return list(advanced.items())

    def _schedule_streams(self, streams: list[Sequence], step: _Step) -> None:
        """`_schedule_running`, with a short way for the usual token: this runs for every one."""
        limits, chunks = self.limits, step.plan.chunks
        size, is_plain = limits.block_size, limits.max_context_tokens is None
        for stream in streams:
            if (
                is_plain
                and step.budget > 1
                and stream.scheduled < len(stream.blocks) * size
                and len(chunks) + 1 < limits.max_num_seqs
                and stream not in step.draining
            ):
                chunks.append(stream.schedule(1))
                step.sequences.append(stream)
                step.budget -= 1
                stream.last_step = step.number
            else:
                self._schedule_running(stream, step)

    def _schedule_queue(self, step: _Step) -> None:
        if self.slo and self.queue:
            step.allowance = self._allowance(self.slo)
        fair_order, budget = self.queue.fair_order, step.budget
        tokens: dict[Sequence, int] = {}
        is_short_of_room, is_cut_short, is_holding = step.short_of_blocks, False, False
        for sequence in self.queue.order:
            if not step.budget:
                break
            if step.allowance and not step.allowance.is_open_to(sequence):
                is_cut_short = True
                continue
            if sequence.state is SequenceStatus.WAITING:
                if is_short_of_room:
                    continue
                if self._is_held(sequence, after_another=is_holding):
                    is_cut_short = is_holding = True
                    continue
                if not self._admit(sequence):
                    is_short_of_room = True
                    continue
                if sequence.imports:
                    continue
                self._swap_in(sequence, step)
                self._copy_stub(sequence, step)
                start = sequence.scheduled
                self._schedule(sequence, step)
            else:
                start = sequence.scheduled
                self._schedule_running(sequence, step)
            tokens[sequence] = max(0, sequence.scheduled - start)
            is_cut_short |= bool(step.budget and sequence in self.queue and step.allowance)
        is_short_of_room |= not self._free_slots and bool(self.waiting)
        self._is_short_of_room = is_short_of_room
        if step.plan.chunks or is_short_of_room or len(self._in_flight) == 1:
            lost = 0.0
            if is_cut_short and step.allowance:
                lost = step.allowance.overhead_share * step.budget / budget
            holders = self._holders() if is_short_of_room else None
            self.delays.planned(fair_order, tokens, lost, holders)

    def _allowance(self, slo: SLOScheduler) -> PrefillBudget | None:
        streams = [each for each in self.running if not (each.hands_off or each in self.queue)]
        streams += self.importing  # or a long step would keep one waiting for its second token
        allowance, hopeless = slo.allow(streams, self.queue.order)
        for sequence in hopeless:
            sequence.standing = DeadlineClass.LATE
            self.queue.reorder()
        return allowance

    def _holders(self) -> list[Sequence]:
        return [*self.running, *self.importing, *self.leased()]

    def _share_room(self, step: _Step) -> None:
        """Preempt for the waiting sequences that have a better claim to the room."""
        blocks = self.pool.free + sum(len(each.releases) for each in self._in_flight)
        claimants, victims = FairShares(self._holders()).settle_claims(
            [each for each in self.queue.fair_order if each.state is SequenceStatus.WAITING],
            [each for each in self.running if not each.hands_off],
            self.leased(),
            Room(self._free_slots, blocks, self.limits),
        )
        for claimant in claimants:
            claimant.has_claim = True
            self.queue.reorder()
        for victim in victims:
            if victim.hands_off:
                self.to_revoke.append(victim)
            else:
                victim.gave_way = self._preempt(victim, step)

    def _schedule_running(self, sequence: Sequence, step: _Step) -> None:
        if (
            not step.budget
            or sequence.state is not SequenceStatus.RUNNING
            or sequence in step.draining
        ):
            return
        context = step.context + len(sequence.tokens)
        if step.context and self.limits.passes_context_limit(context):
            step.budget = 0
        elif self._make_room(sequence, step):
            self._schedule(sequence, step)

    def _schedule(self, sequence: Sequence, step: _Step) -> None:
        count = min(sequence.gap(self.limits.look_ahead), step.budget)
        if self.tapers and sequence.hands_off:
            count = min(count, self._tapered(sequence))
        if step.allowance:
            count = step.allowance.grant(sequence, count)
        chunks, most_chunks = step.plan.chunks, self.limits.max_num_seqs
        for size in [1] * min(count, most_chunks - len(chunks)) if sequence.is_scoring else [count]:
            chunks.append(sequence.schedule(size))
            step.sequences.append(sequence)
            step.budget -= size
        if len(chunks) == most_chunks:
            step.budget = 0
        step.context += len(sequence.tokens)
        sequence.last_step = step.number
        if sequence.gap(look_ahead=False) <= 1:  # it goes on among the streams
            self.queue.discard(sequence)
            sequence.delay_s = 0.0

    def _tapered(self, sequence: Sequence) -> int:
        """Only the last chunk's transfer is waited for, and each half hides the one before."""
        gap = sequence.gap(look_ahead=False)
        least = max(self.limits.least_tapered_tokens, len(sequence.tokens) // 8)
        return gap - gap // 2 if gap // 2 >= least else gap

    def _make_room(self, sequence: Sequence, step: _Step) -> bool:
        """Find the sequence a slot for its next token, at a younger one's cost if need be."""
        if sequence.scheduled < len(sequence.blocks) * self.limits.block_size:
            return True
        while (block := self.pool.allocate(1)) is None:
            step.short_of_blocks = True
            if any(earlier.releases for earlier in self._in_flight):
                return False
            # A prompt on its way to a hand-off is spared: its lease would keep the blocks anyway.
            streams = [each for each in self.running if not each.hands_off]
            shares = FairShares(streams)
            victim = shares.victim(min(streams, key=shares.held), streams) or streams[-1]
            if not self._preempt(victim, step) or victim is sequence:
                return False
        sequence.blocks = sequence.blocks + block  # a new list, since plans share the old one
        return True

    def _preempt(self, victim: Sequence, step: _Step) -> bool:
        """False if it must first leave the steps in flight."""
        if victim.last_step >= self.steps_done:
            step.draining.add(victim)
            return False
        self.counters.preemptions += 1
        computed = victim.computed
        slots = self.swap.allocate(self.limits.blocks_for(computed))
        if slots:
            step.plan.swap_out.extend(zip(victim.blocks, slots, strict=False))
            victim.last_step = step.number
        self._detach(victim)
        self._requeue(victim)
        if slots:
            victim.swap_slots, victim.computed = slots, computed
        return True

    def _swap_in(self, sequence: Sequence, step: _Step) -> None:
        cached = sequence.published
        step.plan.swap_in.extend(
            zip(sequence.swap_slots[cached:], sequence.blocks[cached:], strict=False)
        )
        # Steps run in order and swap out first, so only later steps can reuse these.
        self.swap.release(sequence.swap_slots)
        sequence.swap_slots = []

    def _copy_stub(self, sequence: Sequence, step: _Step) -> None:
        if sequence.stub is not None:
            step.plan.copies.append((sequence.stub, sequence.blocks[sequence.published]))
            step.releases.append(sequence.stub)
            sequence.stub = None

    def _is_held(self, sequence: Sequence, *, after_another: bool = False) -> bool:
        """Whether it must wait, for the sake of the streams' TPOT."""
        if not (self.slo and self.slo.may_hold(sequence)):
            return False
        active = [*self.running, *self.importing]
        return after_another or not self.slo.has_time_for(sequence, active)

    def _admit(self, sequence: Sequence) -> bool:
        """False if there is no room."""
        if not self._free_slots:
            return False
        active = [*self.running, *self.importing]
        # An import brings one more token with it. The last token is computed, for its logits.
        length = len(sequence.tokens) + sequence.awaits_token
        context = length + sum(len(other.tokens) for other in active)
        if active and self.limits.passes_context_limit(context):
            return False
        cached_tokens = self._allocate(sequence, length, sum(not each.hands_off for each in active))
        if cached_tokens is None:
            return False
        first = next(each for each in self.queue.fair_order if each.state is SequenceStatus.WAITING)
        sequence.has_overtaken = first is not sequence and not sequence.has_claim
        sequence.computed = sequence.scheduled = max(sequence.computed, cached_tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(cached_tokens, len(sequence.request.prompt))
            self.counters.prompt_tokens_cached += 0 if sequence.follows else sequence.cached_tokens
            self._admitted.append(sequence)
        if sequence.imports:
            sequence.state = SequenceStatus.IMPORTING
            self.importing.add(sequence)
            self.queue.discard(sequence)
        else:
            sequence.state = SequenceStatus.RUNNING
            insort(self.running, sequence, key=_PRIORITY_AND_AGE)
        return True

    def _allocate(self, sequence: Sequence, length: int, spare: int) -> int | None:
        """Give it blocks, and return how many of its tokens the pool had. None: no room."""
        size, count = self.limits.block_size, self.limits.blocks_for(length)
        reusable = len(sequence.prompt_scores) if sequence.is_scoring else length - 1
        cached = self.pool.find(sequence.hashes(reusable, self.limits))
        found, stub_end = len(cached) * size, len(sequence.request.prompt) - 1
        blocks = None
        if (
            found < stub_end <= min(reusable, found + size - 1)
            and not (sequence.imports or sequence.swap_slots)
            and (digest := sequence.stub_hash(self.limits))
            and (stub := self.pool.find_stub(digest)) is not None
            and (blocks := self.pool.allocate(count + 1, reusing=[*cached, stub], spare=spare))
        ):
            sequence.stub, found = blocks.pop(len(cached)), stub_end
        blocks = blocks or self.pool.allocate(count, reusing=cached, spare=spare)
        if blocks is None:
            return None
        sequence.blocks, sequence.published = blocks, len(cached)
        return found

    def _requeue(self, sequence: Sequence) -> None:
        sequence.state = SequenceStatus.WAITING
        sequence.standing = DeadlineClass.DUE
        sequence.computed = sequence.scheduled = sequence.likely_cached = 0
        self.queue.add(sequence, has_had_turn=True)

    def _detach(self, sequence: Sequence) -> None:
        """Take it out of its queue, and give up all that it holds."""
        self.queue.discard(sequence)
        if sequence.state is SequenceStatus.IMPORTING:
            self.importing.remove(sequence)
        elif sequence.state is SequenceStatus.RUNNING:
            self.running.remove(sequence)
        if sequence.last_step >= self.steps_done:
            self._in_flight[sequence.last_step - self.steps_done].releases += sequence.blocks
        else:
            self.pool.release(sequence.blocks)
        self.swap.release(sequence.swap_slots)
        sequence.blocks, sequence.swap_slots = [], []

    def _publish(self, sequence: Sequence) -> None:
        size = self.limits.block_size
        if not sequence.has_shared_prompt and sequence.computed >= len(sequence.request.prompt):
            sequence.has_shared_prompt = True
            if digest := sequence.stub_hash(self.limits):
                last = sequence.blocks[(len(sequence.request.prompt) - 1) // size]
                self.pool.publish_stub(last, digest)
        if sequence.computed >= (sequence.published + 1) * size:
            hashes = sequence.hashes(sequence.computed, self.limits)
            for index in range(sequence.published, len(hashes)):
                self.pool.publish(sequence.blocks[index], hashes[index])
            sequence.published = len(hashes)
