"""The simulation again, in worlds where streams and prefixes move all the time."""

from collections import Counter

import pytest

from splitserve.config.speculation import SpeculationConfig
from splitserve.core.kv_cache.manager import KVCacheManager
from splitserve.core.kv_transfer.leases import Leases
from splitserve.core.kv_transfer.migration import OutgoingMigrations
from splitserve.core.kv_transfer.prefix_exports import PrefixExports
from tests.core.test_simulation import SEEDS
from tests.core.worlds import moving_world


@pytest.mark.timeout(300 + SEEDS // 10)
def test_streams_and_prefixes_move_with_the_right_tokens():
    seen, seeds = Counter(), SEEDS // 10
    for seed in range(seeds):
        world = moving_world(seed, SpeculationConfig(draft_model="draft") if seed % 2 else None)
        try:
            world.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        assert world.dispatcher.failovers == 0
        seen.update(migrated=world.dispatcher.migrations.status().completed)
        seen.update(pulled=sum(node.core.load().prefix_pulls for node in world.nodes))
    assert min(seen.values()) > seeds // 4, f"the worlds are too gentle: {seen}"


def offer_a_state_that_a_step_in_flight_will_change(monkeypatch):
    offer = OutgoingMigrations._offer

    def offer_at_once(self, attempt, entry):
        last_step, entry.sequence.last_step = entry.sequence.last_step, -1
        offer(self, attempt, entry)
        entry.sequence.last_step = last_step

    monkeypatch.setattr(OutgoingMigrations, "_offer", offer_at_once)


def keep_blocks_that_left_the_window_under_the_copy(monkeypatch):
    catch_up = KVCacheManager.catch_up

    def publish_first(self, sequence):
        self.cache.publish(sequence, min(len(sequence.tokens), sequence.capacity) - 1)
        return catch_up(self, sequence)

    monkeypatch.setattr(KVCacheManager, "catch_up", publish_first)


def pin_nothing(monkeypatch):
    hold = Leases.hold

    def hold_no_blocks(self, lease):
        if lease.sequence is None:
            lease.pool.release(lease.blocks)
            lease.blocks = []
        hold(self, lease)

    monkeypatch.setattr(Leases, "hold", hold_no_blocks)


def offer_a_snapshot_before_its_last_step_is_done(monkeypatch):
    pin = PrefixExports._pin

    def pin_and_forget(self, *arguments):
        lease = pin(self, *arguments)
        self._unwritten.clear()
        return lease

    monkeypatch.setattr(PrefixExports, "_pin", pin_and_forget)


PLANTS = [
    offer_a_state_that_a_step_in_flight_will_change,
    keep_blocks_that_left_the_window_under_the_copy,
    pin_nothing,
    offer_a_snapshot_before_its_last_step_is_done,
]


@pytest.mark.heavy
@pytest.mark.parametrize("plant", PLANTS)
def test_the_simulation_finds_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)

    def run_seeds():
        for seed in range(3000):
            moving_world(seed).run()

    with pytest.raises(AssertionError, match="wrong token"):
        run_seeds()
