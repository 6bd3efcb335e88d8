"""The real core in a made-up world: virtual time, a faulty network, and a model that is a hash.

Each KV slot holds a hash of its token and of every slot before it, and a sampled token is a hash of
the slots that the step really read. So a stale, missing or overwritten slot shows as a wrong token.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, field

from splitserve.core.commands import Deliver, GaveUp, Prove, Pull, Restart, RunStep, Send
from splitserve.core.dispatcher import Dispatcher
from splitserve.core.instance import Instance
from splitserve.core.routing import CacheAware, Route
from splitserve.core.settings import Timeouts
from splitserve.spec.geometry import Layout
from splitserve.spec.peers import Address, Fingerprint, InstanceInfo
from splitserve.spec.plan import PENDING_TOKEN, Compile, Forget
from splitserve.spec.request import Request, Scored, Token

VOCAB = 1000
POISON = VOCAB  # a prompt with this token crashes whoever computes it
TICK_S = 0.25
TIMEOUTS = Timeouts(
    lease_s=4, renew_s=0.5, transfer_s=3, stall_s=1, quiet_s=1, silence_s=3, memory_s=10
)


@dataclass(frozen=True)
class Faults:
    """Each is a probability."""

    late: float = 0
    lost: float = 0
    repeated: float = 0
    failed_pull: float = 0
    stalled_pull: float = 0  # outlasts its deadline, and then writes all the same
    tie: float = 0  # the model has two right tokens, and instances pick differently
    stuck_pull: float = 0  # says that it has failed, and writes later all the same
    failed_proof: float = 0


def chain(previous, token_id):
    return hash((previous, token_id))


def right_tokens(slots, tie):
    digest = hash(tuple(slots))
    first = digest % VOCAB
    return [first, (first + 1) % VOCAB] if (digest >> 20) % 100 < tie * 100 else [first]


def score(slots, token_id, likeliest):
    return Scored(token_id, float(slots[-1] % 10**6), 1, [(0, 0.0)] * likeliest)


def steer(token_id, seed, banned, output):
    """Whatever else a draw says changes its token too. `output` is what a grammar has taken."""
    token_id = (token_id + seed + (0 if output is None else hash(tuple(output)))) % VOCAB
    return VOCAB - 1 if token_id in banned else token_id


@dataclass
class Client:
    request: Request
    front: "Front"
    tokens: list[Token] = field(default_factory=list)
    error: Exception | None = None
    aborted: bool = False

    @property
    def is_done(self):
        return self.aborted or self.error or (self.tokens and self.tokens[-1].finish_reason)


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
            max_running=limits.max_running,
            pids=[],
            transports=(),
            endpoints=[],
        )
        self.kv = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.swap = {}
        self.last_sampled = {}
        self.lexicons, self.grammars = set(), {}
        self.copies = 0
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
                case Compile():
                    self.start_compile(command)
                case Forget(sequence):
                    self.grammars.pop(sequence, None)

    def start_compile(self, order):
        lexicon = order.grammar.lexicon
        assert lexicon.packed or lexicon.digest in self.lexicons
        self.lexicons.add(lexicon.digest)
        took_s = self.world.random.choice([0.002, 0.3]) * self.world.random.random()
        self.world.at(self.world.now + took_s, self.finish_compile, order)

    def finish_compile(self, order):
        error = "a broken grammar" if order.grammar.source == "broken" else None
        self.grammars[order.sequence] = order.output.copy()
        self.handle(self.core.compile_done, order.sequence, error)

    def start_step(self, plan):
        self.steps_in_flight += 1
        assert self.steps_in_flight <= self.limits.max_steps_in_flight
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.limits.max_step_tokens
        assert len(plan.chunks) <= self.limits.max_running
        known = {
            c.sequence: c.start + sum(t != PENDING_TOKEN for t in c.token_ids) for c in plan.chunks
        }
        assert len(known) <= 1 or not self.limits.passes_context_limit(sum(known.values()))
        took_s = self.world.random.uniform(0.001, self.world.step_s)
        took_s += self.world.token_s * sum(len(chunk.token_ids) for chunk in plan.chunks)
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


class Pinned:
    """A policy that sends some prompts between given nodes, whatever their roles."""

    def __init__(self, policy):
        self._policy = policy
        self.pairs = {}

    def route(self, job, members, prefixes):
        by_number = {member.info.address.port: member for member in members}
        pair = self.pairs.get(tuple(job.token_ids), ())
        if (
            (job.in_place and len(set(pair or ())) > 1)
            or not pair
            or not set(pair) <= by_number.keys()
        ):
            return self._policy.route(job, members, prefixes)
        return Route(by_number[pair[0]], by_number[pair[1]], len(job.token_ids), [])


class Front:
    """A router. Like a real one, it hears every live instance announce itself again and again."""

    def __init__(self, world, link, policy, **options):
        self.world, self.link, self.policy = world, link, Pinned(policy)
        self.dispatcher = Dispatcher(self.policy, TIMEOUTS, **options)
        self.members = self.dispatcher.members.by_link
        self.gave_up = 0

    def tick(self, now):
        for node in self.world.nodes:
            address = node.info.address
            is_heard = not node.is_dead and not self.world.is_cut(self.link, address)
            if is_heard and address not in self.members:
                self.dispatcher.add(node.info)
        self.dispatcher.tick(now)

    def handle(self, event, *arguments):
        event(*arguments, self.world.now)
        clients = self.world.clients
        for command in self.dispatcher.commands():
            match command:
                case Send(link, message):
                    self.world.carry(self.link, link, message)
                case Deliver(number, Token() as token):
                    assert not clients[number].is_done
                    clients[number].tokens.append(token)
                case Deliver(number, error):
                    assert not clients[number].is_done
                    clients[number].error = error
                case GaveUp():
                    self.gave_up += 1


class World:
    def __init__(
        self, limits, faults=None, *, roles=None, fronts=1, policy=CacheAware, seed=0, step_s=0.02,
        broken_paths=(), **options,
    ):  # fmt: skip
        self.random = random.Random(seed)
        self.faults, self.step_s = Faults(), step_s
        self.now = 0.0
        self.token_s = self.transfer_token_s = 0.0
        self.stuck_s = 8.0  # at most
        self.stuck_pulls = self.restarts = 0
        self.broken_paths = set(broken_paths)  # as (source, reader)
        self.clients = []
        self._events = []
        self._order = itertools.count()
        self._link_clear_at = {}
        self._cut_until = {}
        roles = roles or ["prefill", "decode"]
        self.nodes = [Node(self, number, each, roles[number]) for number, each in enumerate(limits)]
        self.fronts = [Front(self, link, policy(), **options) for link in range(fronts)]
        self.dispatcher = self.fronts[0].dispatcher
        self.at(0, self._tick)
        self.run_until(lambda: self.now > TICK_S)
        self.faults = faults or Faults()

    def happens(self, probability):
        return self.random.random() < probability

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (max(time, self.now), next(self._order), action, arguments))

    def request(
        self, prompt, max_tokens, pair=None, *, at=0.0, abort_at=None, front=None, **fields
    ):
        front = front or self.random.choice(self.fronts)
        client = Client(Request(prompt=prompt, max_tokens=max_tokens, **fields), front)
        number = len(self.clients)
        self.clients.append(client)
        self.at(at, self._submit, number, pair)
        if abort_at is not None:
            self.at(abort_at, self._abort, number)
        return client

    def proxied(
        self, prompt, max_tokens, pair, *, at=0.0, after_s=1.0, sent=None, choices=1, **fields
    ):
        """As an outside proxy does it. The producer may have been `sent` another prompt."""
        producer, consumer = pair
        salt = fields.get("cache_salt", b"")
        self.request(sent or prompt, 1, (producer, producer), at=at, keeps_kv=True, cache_salt=salt)
        fields |= {"at": at + after_s, "kv_source": self.nodes[producer].info}
        if choices > 1:
            fields |= {"family": len(self.clients), "front": self.fronts[0]}
        for _ in range(choices):
            client = self.request(prompt, max_tokens, (consumer, consumer), **fields)
        return client

    def crash(self, number, down_s, *, is_noticed=True):
        """Peers see its connections close, unless the whole machine has gone."""
        node = self.nodes[number]
        if node.is_dead:
            return
        node.is_dead = True
        address = node.info.address
        if is_noticed:
            for front in self.fronts:
                self.at(self.now, front.handle, front.dispatcher.remove, address, "it crashed")
            for peer in self.nodes:
                self.at(self.now, peer.handle, peer.core.link_lost, address, "it crashed")

        def restart():
            self.nodes[number] = Node(self, number, node.limits, node.info.role)

        self.at(self.now + down_s, restart)

    def freeze(self, number, for_s):
        node = self.nodes[number]
        node.frozen_until = max(node.frozen_until, self.now + for_s)

    def cut(self, one, other, for_s):
        self._cut_until[frozenset((one, other))] = self.now + for_s

    def is_cut(self, one, other):
        return self.now < self._cut_until.get(frozenset((one, other)), 0)

    def carry(self, origin, link, message):
        if self.happens(self.faults.lost) or (self._cut_until and self.is_cut(origin, link)):
            return
        for _ in range(1 + self.happens(self.faults.repeated)):
            # In order on each link, as over TCP, unless the message is late.
            arrival = self.now + self.random.uniform(0.0001, 0.003)
            arrival = max(arrival, self._link_clear_at.get((origin, link), 0))
            self._link_clear_at[origin, link] = arrival
            if self.happens(self.faults.late):
                arrival += self.random.choice([0.05, 1, 15]) * self.random.random()
            self.at(arrival, self._arrive, origin, link, message)

    def run_until(self, condition, within_s=600):
        deadline = self.now + within_s
        while not condition():
            self.now, _, action, arguments = heapq.heappop(self._events)
            assert self.now < deadline, f"stuck: {[node.core.load() for node in self.nodes]}"
            action(*arguments)

    def run(self):
        """To the end. Then prove that every answer was right, and that nothing is held."""
        self.run_until(lambda: all(client.is_done for client in self.clients))
        last_straggler = max(time for time, *_ in self._events)
        self.run_until(lambda: self.now >= last_straggler and self._is_clean())
        for client in self.clients:
            self._check(client)

    def _arrive(self, origin, link, message):
        if isinstance(link, int):
            front = self.fronts[link]
            front.handle(front.dispatcher.receive, origin, message)
        else:
            node = self.nodes[link.port]
            node.handle(node.core.receive, origin, message)

    def _is_clean(self):
        for node in self.nodes:
            held = (node.core.requests, node.core.scheduler.pool.in_use, node.grammars)
            if node.is_dead or any(held) or node.core.scheduler.swap.in_use:
                return False
        for front in self.fronts:
            assert front.dispatcher.in_flight == front.dispatcher.waiting == 0
            for each in front.members.values():
                assert each.queued_tokens == each.streams == each.stream_tokens == 0
                assert not each.is_trying_a_suspect
        return True

    def _check(self, client):
        request = client.request
        if POISON in request.prompt:
            assert client.aborted or "instances in a row failed" in str(client.error)
        elif request.grammar and request.grammar.source == "broken":
            assert client.aborted or "a broken grammar" in str(client.error)
        elif client.error:
            assert self.restarts
            assert "instances in a row failed" in str(client.error)
        slots = list(itertools.accumulate(request.prompt, chain, initial=0))[1:]
        for index, token in enumerate(client.tokens):
            assert token.index == index
            banned = request.stop_token_ids if index < request.min_tokens else ()
            output = request.grammar and [each.token_id for each in client.tokens[:index]]
            assert token.token_id in [
                steer(choice, request.sampling.seed, banned, output)
                for choice in right_tokens(slots, self.faults.tie)
            ], "wrong token"
            self._check_scores(request, token, slots)
            slots.append(chain(slots[-1], token.token_id))
            reason = "length" if index + 1 == request.max_tokens else None
            reason = "stop" if token.token_id in request.stop_token_ids else reason
            assert token.finish_reason == reason
        assert not any(token.finish_reason for token in client.tokens[:-1])

    def _check_scores(self, request, token, slots):
        likeliest = request.logprobs
        right = None if likeliest is None else score(slots, token.token_id, likeliest)
        assert token.score == right, "wrong token score"
        if token.index == 0 and (likeliest := request.prompt_logprobs) is not None:
            pairs = zip(slots, request.prompt[1:], strict=False)
            right = [score([slot], given, likeliest) for slot, given in pairs]
            assert token.prompt_scores == right, "wrong token scores"

    def _submit(self, number, pair):
        client = self.clients[number]
        client.front.policy.pairs[tuple(client.request.prompt)] = pair
        client.front.handle(client.front.dispatcher.submit, number, client.request)

    def _abort(self, number):
        client = self.clients[number]
        client.front.handle(client.front.dispatcher.abort, number)
        client.aborted = True

    def _tick(self):
        for front in self.fronts:
            front.handle(front.tick)
        for node in self.nodes:
            if self.now >= node.frozen_until:
                node.handle(node.core.tick)
        self.at(self.now + TICK_S, self._tick)
