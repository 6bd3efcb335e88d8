import pytest

from testkit.server import wait_until
from tests.runtime.discovery.parts import Instance, Router
from tests.server.monitoring.parts import Scrape


@pytest.mark.heavy
def test_a_router_reports_the_instances_that_join_and_leave(tiny_llama):
    flags = ("--dtype", "float32")
    with Router(tiny_llama, *flags, "--log-requests") as router:

        def total(name, **labels):
            return Scrape(router.http.get("/metrics").text).total(name, **labels)

        body = {"prompt": [5], "max_tokens": 3, "ignore_eos": True, "request_id": "first"}
        overview = router.http.get("/dashboard.json").raise_for_status().json()
        assert overview["bottleneck"]["cause"] == "no_instance"
        with Instance(tiny_llama, router.url, *flags) as instance:
            router.wait_for(instance)
            router.http.post("/v1/completions", json=body).raise_for_status()
            wait_until(lambda: total("generation_tokens_total", instance_id=instance.id) == 3, "3")
            assert total("instance_up") == 1
        wait_until(lambda: total("instance_up") == 0, "the instance to leave")
        assert total("generation_tokens_total", instance_id=instance.id) == 3
        router.wait_for_log("request first: length after 3 tokens")
