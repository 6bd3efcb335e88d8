"""The dashboard in Chromium: against a real server, and with states that are hard to arrange."""

import contextlib
import http.server
import shutil
import threading

import httpx
import msgspec
import pytest

from splitserve.protocol.expert_load import ExpertLoad
from splitserve.protocol.status import TierStats
from testkit.server import Server
from tests.server.monitoring.parts import MARKUP, instance, record, status
from tests.support.chat import make_chat_model

# `make test` collects this file without Playwright, and must report no skip for it.
with contextlib.suppress(ModuleNotFoundError):
    from playwright.sync_api import expect

pytestmark = pytest.mark.heavy

KEY = "sésame"
WIDTHS = (1280, 800, 360)
OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (program := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE, timeout=120_000)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    model = make_chat_model(tmp_path_factory.mktemp("chat-model"))
    flags = ("--mode", "split", "--dtype", "float32", "--served-model-name", MARKUP)
    with Server(model, *flags, api_key=KEY) as server:
        headers = {"Authorization": f"Bearer {KEY}".encode()}
        server.http = httpx.Client(
            base_url=server.url, headers=headers, timeout=60, trust_env=False
        )
        yield server


@pytest.fixture
def page(browser):
    """No test may raise in the page, break its policy, or get markup into it."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        yield page
        assert faults == []
        assert page.locator("img").count() == 0


@contextlib.contextmanager
def under_prefix(url, prefix):
    """A proxy that serves `url` under `prefix`, and nothing outside it. It rewrites Host."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name: value.encode("latin-1") for name, value in self.headers.items()}
            del headers["Host"]
            target = url + self.path.removeprefix(prefix)
            reply = client.request(self.command, target, content=body, headers=headers)
            self.send_response(reply.status_code)
            for name in reply.headers.keys() - {"transfer-encoding", "date"}:
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)
            return None

        do_POST = do_GET

    with (
        httpx.Client(trust_env=False, timeout=60) as client,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()


def type_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def show(page, server, **changes):
    """The real page, with some of its data replaced."""
    overview = server.http.get("/dashboard.json").json() | msgspec.to_builtins(changes)
    page.route("**/dashboard.json", lambda route: route.fulfill(json=overview))
    page.goto(server.url)
    expect(page.locator("#board")).to_be_visible()


def assert_fits(page):
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.locator("html")).to_have_js_property("scrollWidth", width)


def test_a_newcomer_unlocks_it_and_tries_a_prompt_by_keyboard_behind_a_prefix(page, server):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    with under_prefix(server.url, "/team/llm") as url:
        page.goto(url)
        type_key(page, "wrong")
        expect(page.locator("#verdict")).to_contain_text("refused")
        expect(page.locator("#board")).to_be_hidden()
        type_key(page, KEY)
        expect(page.locator("#model")).to_have_text(MARKUP)
        expect(page.locator(".instance b")).to_have_text(["prefill-0", "decode-0"])

        for _ in range(3):
            if page.evaluate("document.activeElement.id") != "prompt":
                page.keyboard.press("Tab")
        page.keyboard.type("Hello")
        page.keyboard.press("Tab")
        page.keyboard.type("4")
        page.keyboard.press("Enter")
        expect(page.locator("#try-note")).to_contain_text("4 tokens: the first in")
        expect(page.locator("#answer")).not_to_be_empty()
        expect(page.locator("#request-rows tr.length .transfer").first).to_be_visible()
        expect(page.locator(".hub")).to_contain_text("KV over shm")

        page.locator("#length").fill("1000000")
        page.locator("#prompt").press("Control+Enter")
        expect(page.locator("#try-note")).to_contain_text("maximum context length")
        page.reload()
        expect(page.locator("#board")).to_be_visible()
        page.goto("about:blank")
    assert [each for each in fetched if not each.startswith(url)] == []


def test_a_page_of_another_origin_cannot_make_its_visitor_send_a_request(browser, server):
    with under_prefix(server.url, "/other") as url, browser.new_page() as page:
        page.goto(f"{url}/live")
        send = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).then(() => 0)"
        with page.expect_response("**/v1/completions") as reply:
            page.evaluate(send, f"{server.url}/v1/completions")
        assert reply.value.status == 403


def test_other_peoples_text_stays_text(page, server):
    body = {"prompt": "confidential", "max_tokens": 2}
    server.http.post("/v1/completions", json=body, headers={"X-Request-Id": MARKUP})
    answer = msgspec.json.encode({"choices": [{"delta": {"content": MARKUP}}]}).decode()
    events = f"data: {answer}\n\ndata: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=events))
    page.goto(server.url)
    type_key(page, KEY)
    expect(page.locator("td.id").first).to_have_text(MARKUP)
    page.locator("#prompt").fill("Hello")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer")).to_have_text(MARKUP)
    assert "confidential" not in page.content()
    assert_fits(page)


@pytest.mark.parametrize(
    ("prefill", "decode", "both"), [(0, 0, 0), (0, 0, 1), (0, 0, 2), (24, 38, 2)]
)
def test_any_number_of_instances_fits_any_width(page, server, prefill, decode, both):
    counts = {"prefill": prefill, "decode": decode, "both": both}
    fleet = [instance(f"{role}-{n}") for role, count in counts.items() for n in range(count)]
    show(page, server, status=status(*fleet), ended=[], history=[])
    expect(page.locator(".instance")).to_have_count(len(fleet))
    expect(page.locator("#no-requests")).to_be_visible()
    assert_fits(page)
    assert "NaN" not in page.locator("#board").inner_html()


@pytest.mark.parametrize(("tp", "pp"), [(4, 1), (32, 2)])
def test_each_expert_rank_has_a_bar_against_its_stages_mean(page, server, tp, pp):
    loads = (ExpertLoad(1, 1),) * (tp * pp)
    sparse = instance("decode-0", tp=tp, pp=pp, expert_parallel=True, expert_load=loads)
    tokens = [200, 0, *[100] * (tp - 2), *[500] * (tp * pp - tp)]
    rates = {f"expert_tokens:{rank}": count for rank, count in enumerate(tokens)}
    show(page, server, status=status(instance("prefill-0"), sparse), rates={"decode-0": rates})
    expect(page.locator(".decode .experts i")).to_have_count(tp * pp)
    expect(page.locator(".experts i.uneven")).to_have_count(1)
    expect(page.locator(".decode dl")).to_contain_text("Busiest expert rank2.00")
    assert "xpert" not in page.locator("#fleet .prefill").inner_html()
    assert_fits(page)
    assert "NaN" not in page.locator("#board").inner_html()


def test_each_tier_shows_its_hits_and_bytes(page, server):
    tiers = {
        "disk": TierStats(hit_tokens=1200, used_bytes=2 * 10**9),
        "mooncake": TierStats(errors=3, is_backing_off=True),
    }
    both = status(instance("prefill-0", kv_store=tiers), instance("decode-0"))
    show(page, server, status=both, rates={"prefill-0": {"disk:read_bytes": 5e7}})
    for text in ("Disk hits1,200 tokens", "2.0 GB", "50 MB/s", "paused", "Mooncake failures3"):
        expect(page.locator("#fleet .prefill dl")).to_contain_text(text)
    assert_fits(page)


def test_failures_are_shown_in_words(page, server):
    failed = instance("decode-0", state="failed", error=MARKUP + "x" * 200)
    show(page, server, status=status(instance("prefill-0"), failed), ended=[record("error")])
    expect(page.locator(".instance.failed")).to_contain_text(MARKUP)
    expect(page.locator("#request-rows")).to_contain_text("failed")
    assert_fits(page)


def test_it_says_when_the_server_has_gone_and_recovers(page, server):
    page.goto(server.url)
    type_key(page, KEY)
    expect(page.locator("#board")).to_be_visible()
    page.context.set_offline(True)
    expect(page.locator("#verdict")).to_contain_text("not answering")
    expect(page.locator("#board")).to_have_class("stale")
    page.context.set_offline(False)
    expect(page.locator("#board")).to_have_class("")
