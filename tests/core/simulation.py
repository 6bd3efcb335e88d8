"""The real core in a made-up world: virtual time, a faulty network, and a model that is a hash.

Each KV slot holds a hash of its token and of every slot before it, and a sampled token is a hash of
the slots that the step really read. So a stale, missing or overwritten slot shows as a wrong token.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, field

from splitserve.core.commands import Deliver, Pull, RunStep, Send
from splitserve.core.dispatcher import Dispatcher, Route
from splitserve.core.instance import Instance
from splitserve.core.settings import Limits, Timeouts
from splitserve.spec.geometry import Layout
from splitserve.spec.peers import Address, Fingerprint, InstanceInfo
from splitserve.spec.plan import PENDING_TOKEN
from splitserve.spec.request import Request, Sampling, Token

VOCAB = 1000
FRONT_END = 0
TICK_S = 0.25
TIMEOUTS = Timeouts(lease_s=4, renew_s=0.5, transfer_s=3, stall_s=1, quiet_s=1, memory_s=10)


@dataclass(frozen=True)
class Faults:
    """Each is a probability."""

    late: float = 0
    lost: float = 0
    repeated: float = 0
    failed_pull: float = 0
    stalled_pull: float = 0  # outlasts its deadline, and then writes all the same
    tie: float = 0  # the model has two right tokens, and instances pick differently


def chain(previous, token_id):
    return hash((previous, token_id))


def right_tokens(slots, tie):
    digest = hash(tuple(slots))
    first = digest % VOCAB
    return [first, (first + 1) % VOCAB] if (digest >> 20) % 100 < tie * 100 else [first]


@dataclass
class Client:
    request: Request
    tokens: list[Token] = field(default_factory=list)
    error: Exception | None = None
    aborted: bool = False

    @property
    def is_done(self):
        return self.aborted or self.error or (self.tokens and self.tokens[-1].finish_reason)


class Node:
    """An instance: the core, and the memory and device that it commands."""

    def __init__(self, world, number, limits):
        self.world, self.number, self.limits = world, number, limits
        self.core = Instance(limits, TIMEOUTS, incarnation=number << 32)
        self.info = InstanceInfo(
            id=f"node-{number}",
            address=Address("node", number),
            layout=Layout(),
            backend="simulated",
            fingerprint=Fingerprint(
                model="hash", dtype="float32", block_size=limits.block_size, kv_format="hash"
            ),
            kv_tokens=limits.num_blocks * limits.block_size,
            endpoints=[],
        )
        self.kv = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.swap = {}
        self.last_sampled = {}
        self.busy_until = 0.0
        self.steps_in_flight = 0

    def handle(self, event, *arguments):
        event(*arguments, self.world.now)
        for command in self.core.commands(self.world.now):
            match command:
                case Send(link, message):
                    self.world.carry(self, link, message)
                case RunStep(plan):
                    self.start_step(plan)
                case Pull():
                    self.start_pull(command)

    def start_step(self, plan):
        self.steps_in_flight += 1
        assert self.steps_in_flight <= self.limits.max_steps_in_flight
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.limits.max_step_tokens
        assert len(plan.chunks) <= self.limits.max_running
        known = sum(c.start + sum(t != PENDING_TOKEN for t in c.token_ids) for c in plan.chunks)
        assert len(plan.chunks) <= 1 or not self.limits.passes_context_limit(known)
        took_s = self.world.random.uniform(0.001, self.world.step_s)
        self.busy_until = max(self.busy_until, self.world.now) + took_s
        self.world.at(self.busy_until, self.finish_step, plan)

    def finish_step(self, plan):
        for block, slot in plan.swap_out:
            assert slot < self.limits.swap_blocks
            self.swap[slot] = self.kv[block].copy()
        for slot, block in plan.swap_in:
            self.kv[block] = self.swap[slot].copy()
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
        if chunk.draw is None:
            return None
        assert chunk.draw.position == len(slots)
        assert len(chunk.draw.history) == len(slots) * chunk.draw.sampling.needs_history
        choices = right_tokens(slots, self.world.faults.tie)
        self.last_sampled[chunk.sequence] = choices[self.number % len(choices)]
        return self.last_sampled[chunk.sequence]

    def start_pull(self, pull):
        world = self.world
        stalls = world.happens(world.faults.stalled_pull)
        took_s = world.random.uniform(1, 8) if stalls else world.random.uniform(0, 0.02)
        world.at(world.now + took_s, self.finish_pull, pull)

    def finish_pull(self, pull):
        source = self.world.nodes[pull.source.address.port]
        fails = self.world.happens(self.world.faults.failed_pull)
        for theirs, ours in zip(pull.source_blocks, pull.target_blocks, strict=True):
            self.kv[ours] = ["junk"] * self.limits.block_size if fails else source.kv[theirs].copy()
        self.handle(self.core.pull_done, pull.id, len(pull.target_blocks), "cut" if fails else None)


class World:
    def __init__(self, limits, faults=None, *, seed=0, step_s=0.02):
        self.random = random.Random(seed)
        self.faults, self.step_s = faults or Faults(), step_s
        self.now = 0.0
        self.nodes = [Node(self, number, each) for number, each in enumerate(limits)]
        self.dispatcher = Dispatcher([node.info for node in self.nodes], TIMEOUTS)
        self.clients = []
        self._events = []
        self._order = itertools.count()
        self._link_clear_at = {}
        self.at(0, self._tick)

    def happens(self, probability):
        return self.random.random() < probability

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def request(self, prompt, max_tokens, route=(0, -1), *, at=0.0, abort_at=None, **fields):
        client = Client(Request(prompt=prompt, max_tokens=max_tokens, **fields))
        number = len(self.clients)
        self.clients.append(client)
        path = Route(self.nodes[route[0]].info, self.nodes[route[1]].info)
        start = max(at, self.now)
        self.at(start, self._dispatch, self.dispatcher.submit, number, client.request, path)
        if abort_at is not None:
            self.at(abort_at, self._abort, number)
        return client

    def carry(self, sender, link, message):
        """`sender` is a node, or None for the front end."""
        if self.happens(self.faults.lost):
            return
        for _ in range(1 + self.happens(self.faults.repeated)):
            # In order on each link, as over TCP, unless the message is late.
            arrival = self.now + self.random.uniform(0.0001, 0.003)
            arrival = max(arrival, self._link_clear_at.get((sender, link), 0))
            self._link_clear_at[sender, link] = arrival
            if self.happens(self.faults.late):
                arrival += self.random.choice([0.05, 1, 15]) * self.random.random()
            origin = sender.info.address if sender else FRONT_END
            if link == FRONT_END:
                self.at(arrival, self._dispatch, self.dispatcher.receive, origin, message)
            else:
                node = self.nodes[link.port]
                self.at(arrival, node.handle, node.core.receive, origin, message)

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

    def _is_clean(self):
        for node in self.nodes:
            load = node.core.load()
            held = (load.waiting, load.running, load.swapped, load.leased, load.importing)
            if any(held) or load.kv_blocks_in_use or node.core.scheduler.swap.in_use:
                return False
        return self.dispatcher.in_flight == self.dispatcher.waiting == 0

    def _check(self, client):
        assert client.error is None
        request = client.request
        slots = list(itertools.accumulate(request.prompt, chain, initial=0))[1:]
        for index, token in enumerate(client.tokens):
            assert token.index == index
            assert token.token_id in right_tokens(slots, self.faults.tie), "wrong token"
            slots.append(chain(slots[-1], token.token_id))
            reason = "length" if index + 1 == request.max_tokens else None
            reason = "stop" if token.token_id in request.stop_token_ids else reason
            assert token.finish_reason == reason
        assert not any(token.finish_reason for token in client.tokens[:-1])

    def _dispatch(self, event, *arguments):
        event(*arguments, self.now)
        for command in self.dispatcher.commands():
            match command:
                case Send(link, message):
                    self.carry(None, link, message)
                case Deliver(number, Token() as token):
                    assert not self.clients[number].aborted
                    self.clients[number].tokens.append(token)
                case Deliver(number, error):
                    self.clients[number].error = error

    def _abort(self, number):
        self.clients[number].aborted = True
        self._dispatch(self.dispatcher.abort, number)

    def _tick(self):
        self._dispatch(self.dispatcher.tick)
        for node in self.nodes:
            node.handle(node.core.tick)
        self.at(self.now + TICK_S, self._tick)


def random_world(seed):
    """Small pools, shared prefixes, aborts, and each kind of fault switched on half the time."""
    draw = random.Random(seed)
    block_size = draw.choice([1, 2, 4, 8])
    longest = 48

    def limits():
        stages = draw.choice([1, 1, 2, 3])
        return Limits(
            num_blocks=-(-longest // block_size) + draw.choice([0, 2, 10, 60]),
            block_size=block_size,
            max_step_tokens=draw.choice([3, 8, 64]),
            max_running=draw.choice([1, 4, 32]),
            max_context_tokens=draw.choice([None, None, None, 20, 100]),
            swap_blocks=draw.choice([0, 6, 100]),
            stages=stages,
            prefix_caching=draw.random() < 0.8,
            look_ahead=stages == 1 and draw.random() < 0.5,
        )

    def maybe(probability):
        return probability * (draw.random() < 0.5)

    faults = Faults(maybe(0.1), maybe(0.04), maybe(0.1), maybe(0.1), maybe(0.1), maybe(0.3))
    nodes = draw.choice([1, 2, 2, 2, 3])
    world = World(
        [limits() for _ in range(nodes)], faults, seed=seed, step_s=draw.choice([0.005, 0.05])
    )
    roles_are_fixed = draw.random() < 0.4
    stems = [[draw.randrange(VOCAB) for _ in range(longest)] for _ in range(3)]
    window_s = draw.choice([0, 0.3, 5])
    for _ in range(draw.randint(4, 24)):
        length = draw.randint(1, longest - 1)
        shared = draw.choice([0, length, draw.randint(0, length)])
        at = draw.uniform(0, window_s)
        world.request(
            draw.choice(stems)[:shared] + [draw.randrange(VOCAB) for _ in range(length - shared)],
            min(draw.choice([1, 2, 10, longest]), longest - length),
            (0, -1) if roles_are_fixed else (draw.randrange(nodes), draw.randrange(nodes)),
            at=at,
            abort_at=at + draw.expovariate(draw.choice([2, 50])) if draw.random() < 0.25 else None,
            stop_token_ids=tuple(range(draw.choice([0, 0, 30, 300]))),
            sampling=Sampling(presence_penalty=draw.choice([0, 0, 1])),
        )
    return world
