"""The pages in a browser: on SQLite, and on PostgreSQL with two workers."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import httpx
import pytest

from tests.builders import raced, row, sm90, table
from tests.server.routes.test_estimate import CONFIG
from tests.serving import HOST_TOKEN, TOKEN, bearer, running_server
from tests.waiting import wait_until
from tuning_tables import codec
from tuning_tables.remote import Client

MARKUP = "<img src=//example.invalid/x onerror=alert(1)>"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MISS = {"device": "h100", "op": "bf16", "m": 4, "n": 800, "k": 64}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def flags(database_url):
    return ("--database", database_url, "--workers", "2") if database_url else ()


@pytest.fixture
def url(tmp_path, flags):
    with running_server(tmp_path, "--allow-replayed", *flags) as server:
        yield server.url


@pytest.fixture
def page(browser, url):
    requested = []
    with browser.new_context() as context:
        context.on("request", lambda request: requested.append(request.url))
        yield context.new_page()
    assert all(each.startswith(url) for each in requested)


def publish(url, content, channel="stable", **options):
    return Client(f"{url}?channel={channel}", TOKEN).publish(content, merge=False, **options)


def report(url, host, misses=(), **state):
    Client(url, TOKEN).report({"host": host, "state": {"name": host, "devices": ["h100"]} | state, "misses": misses})


def visit(page, address, *texts):
    """Once it shows the texts: a worker hears of another's write a moment later."""
    wait_until(lambda: page.goto(address) and all(text in page.inner_text("main") for text in texts), 30)


def follow(page, selector):
    with page.expect_navigation():
        page.click(selector)


def weights(count, speedup=1.25):
    return [row(n=16 * at, speedup=speedup) for at in range(1, count + 1)]


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 400, "height": 800})
    edges = page.eval_on_selector_all("html, td, code, input", "all => all.map(e => e.getBoundingClientRect().right)")
    assert max(edges) <= 400 and page.evaluate("document.documentElement.scrollWidth") <= 400


def test_what_promoting_will_change(page, url, cli, monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)
    monkeypatch.setenv("TUNER_PUBLISHER", "ada")
    publish(url, table(*weights(700)))
    faster = weights(600, 2)
    smaller = table(*faster, row(n=16 * 601, speedup=0.625), opt_in=True)
    publish(url, smaller, "canary")
    for verb in ("promote", "rollback"):
        assert cli(verb, "mine", "--device", "h100", "--server", url).status == 0
    assert publish(url, smaller, "canary", message=MARKUP).revision == 3
    for host, channel, revision in (("a", "canary", 3), ("b", "stable", 1), ("c", "stable", 1), ("d", "stable", 2)):
        report(url, host, channel=channel, revisions={"h100-sxm/mine": revision}, devices=["h100-nvl"])
    report(url, "of another architecture", devices=["l40s"])

    visit(page, url, "revision 3, in place of stable's 1")
    text = page.inner_text(".canary")
    for expected in ("1 slower; 99 lost; 600 faster", "opt_in was False, and is True", f"by ada: {MARKUP}"):
        assert expected in text
    assert "Direct calls: 700 ranges of M lost." in text and "used only when it is named" in text
    assert "1 on the canary, 2 on stable, 1 on neither" in text
    assert re.match(r"lost\s+0.80.\s+direct\s+fp8_row\s+16x256", page.inner_text(".canary tr:nth-child(2)"))
    command = page.inner_text(".canary code")
    assert_fits_a_phone(page)

    follow(page, "text=See all 700 changes")
    assert re.match(r"slower\s+0.50.\s+fp8_row\s+9616x256", page.inner_text("#changes tr:nth-child(2)"))
    assert ("lost" in page.inner_text("#changes"), "faster" in page.inner_text("#changes")) == (True, False)
    assert page.locator("#host-list tr").count() == 1 + 4
    assert_fits_a_phone(page)
    follow(page, "#changes_offset >> text=Next")
    assert "Changes 101 to 200 of 700" in page.inner_text("#changes_offset")
    assert "lost" not in page.inner_text("#changes")

    assert cli(*shlex.split(command)[1:]).status == 0
    visit(page, url, "Canary has the same tables as stable")


def test_stable_stays_in_reach_and_hidden_fields_show(page, url):
    publish(url, table(row()))
    client = Client(f"{url}?channel=canary", TOKEN)
    for at in range(1, 102):
        client.publish(table(row(config=sm90(prefetch_bytes=128 * at))), merge=False)
    visit(page, url, "revision 102")
    assert re.search(r"prefetch_bytes=0\b.*prefetch_bytes=12928", page.inner_text(".canary"), re.S)
    follow(page, 'h3 >> text="mine"')
    assert "revision 1, on stable" in page.inner_text("#name")
    follow(page, "#revisions_offset >> text=Next")
    assert "Revisions 11 to 20 of 102" in page.inner_text("#revisions_offset")
    follow(page, "#channels >> text=Canary")
    assert "against stable's revision 1" in page.inner_text("#diff")


def test_lookups_filters_and_rows_of_other_kinds(page, url):
    stored = codec.to_json(table(*weights(250), row(op="bf16", versions={"driver": "570"})))
    stored["rows"].append(row().to_json() | {"op": "later_op", "later_experts": 128, "later_gate": "silu"})
    publish(url, mine := codec.from_json(stored))
    publish(url, replace(mine, rows=(*mine.rows, row(65, 128))), "canary")
    report(url, "a", versions={"driver": "580"})

    def ask(expected, **fields):
        form = {"m": 8, "n": 512, "k": 256, "device": "h100"} | fields
        page.select_option("[name=channel]", form.pop("channel", "stable"))
        for name, text in form.items():
            page.fill(f"[name={name}]", str(text))
        follow(page, "button")
        visit(page, page.url.partition("#")[0], expected)
        return page.inner_text("#answer")

    publish(url, table(row(1, 8, n=4096, k=4096), name="other"), "canary")
    visit(page, url, "revision 2", "a table that stable does not have", "h100-sxm/llama_8b_fp8 serves in its place")
    assert page.locator("svg polyline").count() > 20
    ask("whole numbers", m=MARKUP)
    ask("the known devices are h100-sxm, h200", device="h1000")
    ask("tuner sweep --weight 512x256 --op fp8_row --m 65", m=65)
    assert "tuner" not in ask("multiples of 16", n=100)
    ask("hit: mine covers", m=65, channel="canary")
    follow(page, "#answer a")
    assert re.fullmatch(r"fp8_row\s+512x256\s+65..128.*", page.inner_text("#rows tr:not(.head)"), re.S)

    follow(page, "text=Show all")
    assert "Rows 1 to 200 of 252" in page.inner_text("#offset")
    assert "512x256 later_experts=128 later_gate=silu" in page.inner_text("#foreign")
    page.select_option("[name=op]", "bf16")
    page.fill("[name=weight]", "512 x 256")
    follow(page, "button")
    assert "stale: driver 570 is now 580" in page.inner_text("#rows")
    assert [page.locator(part).count() for part in ("#rows tr:not(.head)", "polyline", "#foreign")] == [1, 1, 0]


def test_misses_hosts_errors_and_the_api(page, url):
    odd = [MISS | {"captured": True, "curable": False, "reason": MARKUP}, MISS | {"count": 99, "later_rank": 16}]
    report(url, MARKUP, [*odd, *(MISS | {"n": 8 * at} for at in range(100, 130))])
    for number in range(25):
        report(url, f"host {number}")
    visit(page, url, "Misses 1 to 20 of 31", "Hosts 1 to 20 of 26", "old revision")
    assert "800x64 later_rank=16" in page.inner_text("#eager")
    assert MARKUP in page.inner_text("#captured") and MARKUP in page.inner_text("#host-list")
    assert_fits_a_phone(page)
    follow(page, "#eager_offset >> text=Next")
    assert "tuner sweep --weight 800x64 --op bf16 --m 4" in page.inner_text("#eager")

    for path, status, cause in (
        ("/tables/h1000/mine", 404, "the known devices are h100-sxm"),
        ("/tables/h100/llama_8b_fp8?revision=x", 422, "revision"),
        ("/no/such/page", 404, "Not Found"),
    ):
        assert (page.goto(url + path).status, cause in page.inner_text("#error")) == (status, True)
    follow(page, "header >> text=Estimate")
    assert_fits_a_phone(page)
    follow(page, "header >> text=API")
    text = page.inner_text("main")
    routes = httpx.get(f"{url}/openapi.json").json()["paths"]
    assert all(f"{method.upper()} {path}" in text for path in routes for method in routes[path])
    assert "stable | canary" in text and "list of RevisionInfo" in text
    assert_fits_a_phone(page)


def test_downloads_after_signing_in(browser, tmp_path, flags):
    with running_server(tmp_path, *flags, "--private-reads") as server, browser.new_context() as context:
        page, ours = context.new_page(), row(n=1024, config=sm90(prefetch_bytes=1024))
        publish(server.url, mine := table(row(), ours))
        page.goto(f"{server.url.replace('//', f'//me:{HOST_TOKEN}@')}/tables/h100-sxm/mine")
        page.goto(f"{server.url}/tables/h100-sxm/mine")
        assert "can express 1 of the 2 rows" in page.inner_text("#downloads")
        saved = {}
        for format in ("json", "csv", "parquet", "mojo"):
            with page.expect_download() as download:
                page.click(f'#downloads >> text="{format}"')
            saved[download.value.suggested_filename] = download.value.path().read_bytes()
        assert json.loads(saved["mine.json"]) == codec.to_json(mine)
        assert b"TuningConfigSM90(" in saved["mine.mojo"] and saved["mine.parquet"].startswith(b"PAR1")

        publish(server.url, table(ours))
        page.reload()
        assert page.locator("#downloads a").all_inner_texts() == ["json", "csv", "parquet"]
        refused = httpx.get(f"{server.url}/v1/tables/h100/mine?format=mojo", headers=bearer(HOST_TOKEN))
        assert (refused.status_code, "MAX has no prefetch_bytes" in refused.text) == (409, True)


def test_a_canary_that_switches_an_engine_off_says_so_and_its_command_is_refused(page, url, cli, monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)
    publish(url, table(raced(vllm=12, sglang=12)))
    publish(url, table(raced(vllm=9, sglang=12)), "canary", force=True)
    visit(page, url, "vllm: 1 range of M lost.", "sglang: no change.", "refused unless you add --force")
    assert "No config or time" not in page.inner_text(".canary")
    assert re.search(r"1.20. sm90.*vllm's own kernel.*slower than vllm's", page.inner_text(".canary table"), re.S)
    command = shlex.split(page.inner_text(".canary code"))[1:]
    assert [cli(*command, *flags).status for flags in ([], ["--force"])] == [2, 0]


def test_the_lookup_form_shows_the_fields_of_its_op_and_ignores_the_others(page, url):
    def shown(op):
        page.select_option("[name=op]", op)
        return [each.get_attribute("name") for each in page.locator(".dimension input:visible").all()]

    def ask(op, **fields):
        shown(op)
        for name, text in fields.items():
            page.fill(f"[name={name}]", str(text))
        follow(page, "button")
        return page.inner_text("#answer")

    page.goto(url)
    assert [shown(op) for op in ("bf16", "grouped_bf16", "lora_bf16", "moe_fp8_block")] == [
        ["chained"],
        ["experts"],
        ["lora_rank", "lora_slices", "loras"],
        ["experts", "global_experts", "top_k"],
    ]
    assert re.fullmatch("moe_fp8_block needs experts and top_k.*", ask("moe_fp8_block", m=16, n=768, k=2048))
    assert re.search(r"hit: .*, 1\.\d\d times vllm, ", ask("moe_fp8_block", experts=128, top_k=8), re.S)
    assert ask("fp8_row", n=4096, k=4096).startswith("hit: llama_8b_fp8")
    assert_fits_a_phone(page)


def test_the_command_of_one_miss_tunes_and_publishes_it(page, url, cli, monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)
    monkeypatch.setattr("tuner.measure.gpus.usable_gpus", list)
    for device in ("h100", "h200"):
        Client(url, TOKEN).withdraw(device, "llama_8b_fp8")
    report(url, "h" * 190, [{"device": "h100", "op": "fp8_row", "m": 16, "n": 4096, "k": 4096}])
    visit(page, url, "4096x4096", "--name misses --push")  # a plot's legend may have the first text alone
    page.set_viewport_size({"width": 1000, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 1000
    done = cli(*shlex.split(page.inner_text("#eager code"))[1:], "--trials", 2)
    assert "Published as revision 1 on stable" in done.err
    visit(page, url, "No host has reported a miss that is still open")


def test_plots_fill_the_page_and_are_not_clipped(page, url):
    publish(url, table(row(1, 8, speedup=2), row(9, 16, speedup=400), raced(vllm=11.5)))
    visit(page, f"{url}/tables/h100/mine", "fp8_row_fast: speed-up over vllm")
    plot = page.locator("figure").first
    assert "400" in plot.locator("svg text").all_text_contents() and plot.bounding_box()["width"] > 550
    assert re.search(r"1.15.\s+1.25.\s+10.00", page.inner_text("#rows"))


def test_a_long_config_is_estimated_under_its_name_after_signing_in(browser, tmp_path):
    config = CONFIG | {"_name_or_path": "someone/Big-Model", "labels": ["x" * 20] * 3000}
    with running_server(tmp_path, "--private-reads") as server:
        assert httpx.post(f"{server.url}/estimate", data={"model": "llama-8b-fp8"}).status_code == 401
        with browser.new_context(http_credentials={"username": "me", "password": HOST_TOKEN}) as context:
            (page := context.new_page()).goto(f"{server.url}/estimate")
            assert page.inner_text("#subject").startswith("llama_8b_fp8 in vllm on h100-sxm")
            page.fill("[name=config]", json.dumps(config))
            follow(page, "button")
            assert page.inner_text("#subject") == "big_model in vllm on h100-sxm from the pasted config"
