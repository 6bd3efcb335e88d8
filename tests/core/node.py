"""A simulated instance: the real core, over a model that is a hash.

Each KV slot holds a hash of its token and of every slot before it, and a sampled token is a hash of
the slots that the step really read. So a stale, missing or overwritten slot shows as a wrong token.
"""

from splitserve.config.network import Address
from splitserve.config.parallel import Layout
from splitserve.core.commands import Prove, Pull, Restart, RunStep, Send
from splitserve.core.instance import Instance
from splitserve.core.timeouts import Timeouts
from splitserve.protocol.instance_info import Fingerprint, InstanceInfo, SharedCores
from splitserve.protocol.request import TokenLogprobs
from splitserve.protocol.step import PENDING_TOKEN, CompileGrammar, ReleaseGrammar

VOCAB = 1000
POISON = VOCAB  # a prompt with this token crashes whoever computes it
TICK_S = 0.25
TIMEOUTS = Timeouts(
    lease_s=4, renew_s=0.5, transfer_s=3, jam_s=1, stall_s=3, quiet_s=1, silence_s=3, memory_s=10
)


def chain(previous, token_id):
    return hash((previous, token_id))


def right_tokens(slots, tie):
    digest = hash(tuple(slots))
    first = digest % VOCAB
    return [first, (first + 1) % VOCAB] if (digest >> 20) % 100 < tie * 100 else [first]


def score(slots, token_id, likeliest):
    return TokenLogprobs(token_id, float(slots[-1] % 10**6), 1, [(0, 0.0)] * likeliest)


def steer(token_id, seed, banned, output):
    """Whatever else a draw says changes its token too. `output` is what a grammar has taken."""
    token_id = (token_id + seed + (0 if output is None else hash(tuple(output)))) % VOCAB
    return VOCAB - 1 if token_id in banned else token_id


class Node:
    """One run of an instance: the core, and the memory and device that it commands."""

    def __init__(self, world, number, limits, role):
        self.world, self.number, self.limits = world, number, limits
        incarnation = world.random.getrandbits(62)
        self.core = Instance(limits, TIMEOUTS, incarnation)
        tokens = limits.num_blocks * limits.block_size
        self.info = InstanceInfo(
            id=f"node-{number}",
            incarnation=incarnation,
            role=role,
            address=Address("node", number),  # every run has the same, as in a narrow port range
            layout=Layout(),
            backend="simulated",
            fingerprint=Fingerprint(
                model="hash", dtype="float32", block_size=limits.block_size, kv_format="hash"
            ),
            kv_tokens=tokens,
            max_model_len=tokens,
            max_num_seqs=limits.max_num_seqs,
            pids=[],
            transports=("tcp",),
            endpoints=[],
            cores=SharedCores(pool="cpu", threads=world.cores) if world.cores else None,
        )
        self.kv = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.swap = {}
        self.last_sampled = {}
        self.lexicons, self.grammars = set(), {}
        self.copies = 0
        self.threads_used = []
        self.busy_until = self.frozen_until = 0.0
        self.steps_in_flight = 0
        self.proven = set()
        self.is_dead = False

    def handle(self, event, *arguments):
        if self.is_dead:
            return
        if self.world.now < self.frozen_until:
            self.world.at(self.frozen_until, self.handle, event, *arguments)
            return
        event(*arguments, self.world.now)
        for command in self.core.commands(self.world.now):
            match command:
                case Send(link, message):
                    self.world.carry(self.info.address, link, message)
                case RunStep(plan):
                    self.start_step(plan)
                case Pull():
                    self.start_pull(command)
                case Prove(source):
                    self.start_proof(source)
                case Restart():
                    self.world.restarts += not self.is_dead
                    self.world.crash(self.number, down_s=0.5)
                case CompileGrammar():
                    self.start_compile(command)
                case ReleaseGrammar(sequence):
                    self.grammars.pop(sequence, None)

    def start_compile(self, order):
        tokenizer_info = order.grammar.tokenizer_info
        assert tokenizer_info.packed or tokenizer_info.digest in self.lexicons
        self.lexicons.add(tokenizer_info.digest)
        took_s = self.world.random.choice([0.002, 0.3]) * self.world.random.random()
        self.world.at(self.world.now + took_s, self.finish_compile, order)

    def finish_compile(self, order):
        error = "a broken grammar" if order.grammar.source == "broken" else None
        self.grammars[order.sequence] = order.output.copy()
        self.handle(self.core.compile_done, order.sequence, error)

    def start_step(self, plan):
        self.steps_in_flight += 1
        assert self.steps_in_flight <= self.limits.max_steps_in_flight
        assert (
            sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.limits.max_num_batched_tokens
        )
        assert len(plan.chunks) <= self.limits.max_num_seqs
        known = {
            c.sequence: c.start + sum(t != PENDING_TOKEN for t in c.token_ids) for c in plan.chunks
        }
        assert len(known) <= 1 or not self.limits.passes_context_limit(sum(known.values()))
        took_s = self.world.random.uniform(self.world.least_step_s, self.world.step_s)
        took_s += self.world.token_s * sum(len(chunk.token_ids) for chunk in plan.chunks)
        if self.world.cores:
            self.threads_used.append(plan.threads)
            took_s *= (self.world.cores / max(plan.threads, 1)) ** self.world.scaling
        self.busy_until = max(self.busy_until, self.world.now) + took_s
        self.world.at(self.busy_until, self.finish_step, plan)

    def finish_step(self, plan):
        if any(POISON in chunk.token_ids for chunk in plan.chunks) and not self.is_dead:
            self.world.crash(self.number, down_s=0.5)
        for block, slot in plan.swap_out:
            assert slot < self.limits.swap_blocks
            self.swap[slot] = self.kv[block].copy()
        for slot, block in plan.swap_in:
            self.kv[block] = self.swap[slot].copy()
        for source, target in plan.copies:
            self.kv[target] = self.kv[source].copy()
            self.copies += 1
        sampled = [self.compute(chunk) for chunk in plan.chunks]
        self.steps_in_flight -= 1
        self.handle(self.core.step_done, [token for token in sampled if token is not None])

    def compute(self, chunk):
        size = self.limits.block_size
        slots = [slot for block in chunk.blocks for slot in self.kv[block]][: chunk.start]
        for position, token_id in enumerate(chunk.token_ids, chunk.start):
            if token_id == PENDING_TOKEN:
                token_id = self.last_sampled[chunk.sequence]
            slots.append(chain(slots[-1] if slots else 0, token_id))
            self.kv[chunk.blocks[position // size]][position % size] = slots[-1]
        return chunk.draw and self.draw(chunk.sequence, chunk.draw, slots)

    def draw(self, sequence, draw, slots):
        assert draw.position == len(slots)
        assert len(draw.history) == len(slots) * draw.sampling.needs_history
        taken = None
        if draw.output is not None:
            if (taken := self.grammars.get(sequence)) is None:
                self.last_sampled[sequence] = 0
                return "no grammar"
            fresh = draw.output[len(taken) :]
            taken += [self.last_sampled[sequence] if t == PENDING_TOKEN else t for t in fresh]
        token_id = draw.given
        if token_id is None:
            choices = right_tokens(slots, self.world.faults.tie)
            choice = choices[self.number % len(choices)]
            token_id = steer(choice, draw.sampling.seed, draw.banned, taken)
        self.last_sampled[sequence] = token_id
        return token_id if draw.logprobs is None else score(slots, token_id, draw.logprobs)

    def start_proof(self, source):
        world = self.world
        fails = (
            world.happens(world.faults.failed_proof)
            or world.is_cut(self.info.address, source.address)
            or (source.address.port, self.number) in world.broken_paths
        )
        if not fails:
            self.proven.add(source.incarnation)
        verdict = (self.core.proof_done, source.incarnation, "no path" if fails else None)
        world.at(world.now + world.random.uniform(0, 0.01), self.handle, *verdict)

    def start_pull(self, pull):
        world = self.world
        assert pull.source.incarnation in self.proven
        if world.happens(world.faults.stuck_pull):
            world.stuck_pulls += 1
            world.at(world.now + 0.1, self.handle, self.core.pull_stuck, pull.id, "timed out")
            world.at(
                world.now + 0.2 + world.stuck_s * world.random.random(), self.finish_pull, pull
            )
            return
        stalls = world.happens(world.faults.stalled_pull)
        took_s = world.random.uniform(1, 8) if stalls else world.random.uniform(0, 0.02)
        took_s += world.transfer_token_s * len(pull.source_blocks) * self.limits.block_size
        world.at(world.now + took_s, self.finish_pull, pull)

    def finish_pull(self, pull):
        source = self.world.nodes[pull.source.address.port]
        fails = (
            self.world.happens(self.world.faults.failed_pull)
            or self.world.is_cut(self.info.address, source.info.address)
            or max(pull.source_blocks) >= source.limits.num_blocks
        )
        for theirs, ours in zip(pull.source_blocks, pull.target_blocks, strict=True):
            self.kv[ours] = ["junk"] * self.limits.block_size if fails else source.kv[theirs].copy()
        self.handle(self.core.pull_done, pull.id, len(pull.target_blocks), "cut" if fails else None)
