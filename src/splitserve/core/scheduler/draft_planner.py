"""Fitting the speculator's drafts into a step, and taking back those that are rejected.

Drafts get only what is left over: the tokens and rows that a step has not used, and blocks that no
running stream may need next. A step that has a prompt gets none, since it has no time to spare.
"""

from msgspec.structs import replace

from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.scheduler.steps import PlannedStep
from splitserve.core.sequence import Sequence
from splitserve.core.speculation.speculator import Extension, Speculator
from splitserve.protocol.request import Token
from splitserve.protocol.step import Chunk, SamplerOutput


class DraftPlanner:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._config, self._kv = scheduler, scheduler.config, scheduler.kv
        config = self._config.speculation
        self.speculator = Speculator(config, self._config, self._kv.config) if config else None

    def needs_tokens(self) -> bool:
        """Whether the next step should wait for the one in flight, as drafts have to."""
        scheduler = self._scheduler
        if self.speculator is None or scheduler.in_flight[-1].speculates:
            return self.speculator is not None
        if scheduler.queue and not scheduler.is_short_of_room:
            return False
        streams = [each for each in scheduler.running if each.generated and not each.hands_off]
        budget = self._config.max_num_batched_tokens - len(streams)
        return bool(streams and self.speculator.choose(streams, budget, len(scheduler.running)))

    def extend(self, step: PlannedStep) -> None:
        chunks = step.plan.chunks
        if self.speculator is None or not chunks or any(each.is_prefill for each in chunks):
            return
        places = {
            sequence: place
            for place, sequence in enumerate(step.sequences)
            if sequence.will_decode and sequence.generated and chunks[place].samples
        }
        budget = self._config.max_num_batched_tokens - sum([len(c.token_ids) for c in chunks])
        running = len(self._scheduler.running)
        for extension in self.speculator.choose(list(places), budget, running) if places else ():
            place = places[extension.sequence]
            chunks[place] = self._extended(chunks[place], extension, step)

    def verify(self, sequence: Sequence, chunk: Chunk, outputs: list[SamplerOutput]) -> list[Token]:
        """Append the drafts that it keeps. Call it before the step's blocks are released."""
        assert self.speculator is not None
        accepted, counters = chunk.accepted(outputs), self._scheduler.counters
        counters.tokens_drafted += chunk.drafts
        counters.tokens_accepted += accepted
        sequence.computed -= chunk.drafts - accepted
        if accepted < chunk.drafts and chunk.snapshot:
            self._kv.rewind(sequence, chunk.snapshot)
            sequence.computed, sequence.replayed = chunk.snapshot.length, accepted
        sequence.scheduled = sequence.computed
        kept = zip(chunk.draft_token_ids, outputs[:accepted], strict=False)
        tokens = [sequence.append(token_id, each.logprobs) for token_id, each in kept]
        self.speculator.step_done(sequence, accepted, outputs[accepted].proposal)
        return tokens

    def _extended(self, chunk: Chunk, extension: Extension, step: PlannedStep) -> Chunk:
        sequence, drafts, order = extension
        kv, streams = self._kv, len(self._scheduler.running)
        drafts = drafts[: self._config.max_logit_rows - step.rows[sequence.dp_rank]]
        steps = min(order.model_steps, sequence.tokens_left - len(drafts) - 1) if order else 0
        while sequence.capacity < sequence.scheduled + len(drafts) + steps:
            if not kv.grow(sequence, streams):
                break
        room = sequence.capacity - sequence.scheduled
        drafts, checkpoint = drafts[:room], None
        if drafts and kv.has_state:
            checkpoint = None if chunk.snapshot else kv.checkpoint(sequence, streams)
            drafts = drafts if checkpoint else []
        order = order and replace(order, model_steps=min(steps, room - len(drafts)))
        step.rows[sequence.dp_rank] += len(drafts)
        step.speculates |= bool(drafts or order)
        return sequence.with_drafts(chunk, drafts, order, checkpoint)
