"""Each server works out a key's tenant by itself, and they must agree."""

import pytest

from tests.runtime.discovery.parts import ENV
from tests.runtime.external_proxy.parts import KVRoleServer, prompts, running


@pytest.mark.heavy
def test_kv_crosses_under_one_key_and_never_to_another(tiny_llama):
    flags = ("--dtype", "float32", "--api-key")
    producer = KVRoleServer(tiny_llama, "--kv-role", "producer", *flags, "alice", "bob", env=ENV)
    consumer = KVRoleServer(
        tiny_llama, "--kv-role", "consumer", *flags, "bob", "carol", "alice", env=ENV
    )
    fresh = prompts(70, "keys")
    with running(producer, consumer):
        producer.http.headers["Authorization"] = "Bearer alice"
        for key, outcome in (("alice", "completed"), ("bob", "other_prompt")):
            consumer.http.headers["Authorization"] = f"Bearer {key}"
            prompt = next(fresh)
            with consumer.counting(**{outcome: 1}):
                consumer.consume(prompt, producer.produce(prompt))
