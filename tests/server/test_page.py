import shutil

import pytest

from tests.builders import row, table
from tests.serving import TOKEN, running_server
from tuning_tables.remote import Client

MARKUP = "<img src=//example.invalid/x onerror=alert(1)>"
QUIET = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET).new_page()


def test_the_page_in_a_browser(page, tmp_path):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with running_server(tmp_path) as server:
        client = Client(server.url, TOKEN)
        for speedup in (1.1, 1.5):
            client.publish(table(row(speedup=speedup, versions={"driver": "570"})))
        miss = {"device": "h100", "op": "bf16", "m": 4, "n": 800, "k": 64}
        state = {"name": MARKUP, "devices": ["h100"], "versions": {"driver": "580"}, "revisions": {"h100-sxm/mine": 1}}
        client.report(
            {
                "host": "a",
                "state": state,
                "misses": [miss, miss | {"captured": True, "curable": False, "reason": MARKUP}],
            }
        )

        page.goto(server.url)
        assert "tuner sweep --weight 800x64 --op bf16 --m 4" in page.inner_text("#eager")
        assert MARKUP in page.inner_text("#captured")
        assert "old revision" in page.inner_text("main")
        assert page.locator("svg polyline").count() > 20
        for m, expected in (
            ("8", "hit: mine covers"),
            ("65", "tuner sweep --weight 512x256"),
            (MARKUP, "whole numbers"),
        ):
            for name, text in (("m", m), ("n", "512"), ("k", "256")):
                page.fill(f"[name={name}]", text)
            with page.expect_navigation():
                page.click("button")
            assert expected in page.inner_text("#answer")
        page.get_by_role("link", name="mine", exact=True).click()
        assert "stale: driver 570 is now 580" in page.inner_text("#rows")
        page.get_by_role("link", name="changes").click()
        assert "faster" in page.inner_text("#changes")
    assert all(url.startswith(server.url) for url in requested)
