"""A user's day in the console, in headless Chromium. SCREENSHOTS names a folder to keep pictures of it in."""

import os
import shutil
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pytest
import wasmgrid
from nodes import Nodes
from playwright.sync_api import Page, expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
BUILT = Path(__file__).parents[3] / "jobs" / "built"
TABLES = [
    "create table customers (id bigint primary key, name text, country text) with (backups = 1)",
    "create table invoices (invoice_id bigint, customer_id bigint references customers, total numeric(12,2), "
    "primary key (invoice_id, customer_id))",
    "insert into customers select n, 'Customer ' || n, (array['Japan', 'India', 'Brazil', 'Kenya'])[1 + n * n % 7 % 4] "
    "from generate_series(1, 20000) n",
    "insert into invoices select n, least(1 + n % 24000, 20000), n % 997 from generate_series(1, 60000) n",
]
REPORT = """select country, sum(total) as revenue
from invoices join customers on customer_id = id
group by 1 order by 2 desc"""


@pytest.fixture
def own_nodes(tmp_path: Path) -> Iterator[Nodes]:
    with Nodes(tmp_path) as nodes:
        yield nodes


@pytest.fixture
def url(own_nodes: Nodes) -> Iterator[str]:
    command, variables = [own_nodes.binary, "console"], os.environ | own_nodes.variables
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as console:
        assert console.stdout
        yield console.stdout.readline().strip()
        console.terminate()


@pytest.fixture
def page(url: str) -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, faults = browser.new_page(viewport={"width": 1280, "height": 720}), []
        page.on("pageerror", lambda error: faults.append(error.message))
        expect.set_options(timeout=45_000)
        page.goto(url)
        yield page
        browser.close()
    assert not faults


def picture(page: Page, name: str) -> None:
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1200)
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def go(page: Page, screen: str) -> None:
    page.get_by_role("link", name=screen, exact=True).press("Enter")
    expect(page).to_have_title(f"{screen} · wasmgrid")


def run_sql(page: Page, text: str) -> None:
    page.get_by_label("SQL").fill(text)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def test_only_its_own_page_is_answered(url: str) -> None:
    def status(address: str, data: bytes | None = None, **headers: str) -> int:
        request = urllib.request.Request(address, data, headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as answer:
                assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
                return int(answer.status)
        except urllib.error.HTTPError as error:
            return error.code

    origin = url.rsplit("/", 2)[0]
    assert status(url) == status(f"{url}api/cluster", b"", Origin=origin) == 200
    assert status(f"{origin}/") == status(f"{origin}/0/app.js") == status(f"{origin}/0/api/cluster", b"") == 403
    assert status(f"{url}api/cluster", b"", Origin="http://127.0.0.1:1") == 403
    assert status(url, Host="127.0.0.1.test") == 421


def test_a_day(own_nodes: Nodes, page: Page) -> None:
    health, main = page.locator("#health"), page.locator("main")
    expect(health).to_contain_text("All is well")
    go(page, "SQL")
    for statement in TABLES:
        run_sql(page, statement)
        expect(main.get_by_role("status")).to_contain_text(statement.split()[0].upper())
    run_sql(page, f"update customers set name = '{MARKUP}' where id = 2")
    query(page)
    browse(page)
    run_jobs(own_nodes, page)

    go(page, "Placement")
    page.get_by_label("id", exact=True).fill("47")
    page.keyboard.press("Enter")
    with wasmgrid.connect(own_nodes.addresses, own_nodes.credentials) as grid:
        owners = grid.cache("customers").locate(47)
    expect(main).to_contain_text(f"Partition {owners['partition']}: primary on {owners['primary']}")
    expect(main).to_contain_text("skewed")
    expect(page.locator(".cell.found")).to_have_count(2)
    picture(page, "placement")
    own_nodes.kill("n2")
    expect(health).to_contain_text("n2")
    expect(page.locator(".card.bad .cell.offline").first).to_be_visible()
    expect(page.locator(".cells .primary")).to_have_count(64)
    page.emulate_media(color_scheme="dark")
    picture(page, "failover")
    go(page, "Cluster")
    picture(page, "cluster")
    own_nodes.start("n2")
    expect(health).to_contain_text("All is well")
    for name in ("n1", "n2", "n3"):
        own_nodes.kill(name)
    expect(health).to_contain_text("The cluster is lost")


def query(page: Page) -> None:
    main = page.locator("main")
    run_sql(page, "select nothing from customers")
    expect(main.get_by_role("alert")).to_contain_text("nothing")
    run_sql(page, f"select 9007199254740993 as \"{MARKUP}\", '=1' from invoices")
    expect(main.get_by_role("status")).to_contain_text("the first 1,000 rows")
    expect(main.locator("th").first).to_have_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.path().read_text().count("9007199254740993,'=1\n") == 60_000
    run_sql(page, REPORT)
    page.get_by_role("button", name="Chart").click()
    expect(main).to_contain_text("revenue by country")
    picture(page, "chart")
    page.get_by_role("button", name="Explain").click()
    expect(page.locator(".step.good")).to_contain_text("Inner join")
    page.get_by_label("SQL").fill("select count(*) from invoices join customers on invoice_id = id")
    page.get_by_role("button", name="Explain").click()
    expect(page.locator(".step.warn").first).to_contain_text("shuffled")
    picture(page, "plan")
    page.get_by_role("button", name="select country").click()
    expect(page.get_by_label("SQL")).to_have_value(REPORT)


def browse(page: Page) -> None:
    main = page.locator("main")
    go(page, "Caches")
    expect(main.get_by_role("cell", name=MARKUP)).to_be_visible()
    assert main.locator("img").count() == 0
    main.get_by_role("link", name="invoices").click()
    expect(main).to_contain_text("60,000")
    page.get_by_role("button", name="Next").press("Enter")
    expect(main).to_contain_text("Rows 26 to 50")
    expect(page.get_by_role("button", name="Next")).to_be_focused()
    picture(page, "caches")


def run_jobs(nodes: Nodes, page: Page) -> None:
    main = page.locator("main")
    nodes.run("job", "deploy", BUILT / "top-customers.wasm", "--name", "shop")
    go(page, "Jobs")
    expect(main).to_contain_text("shop:top_customers")
    page.get_by_label("Arguments").fill('{"n": 2}')
    page.keyboard.press("Enter")
    expect(main.get_by_role("status")).to_contain_text("60,000 rows")
    expect(main.locator("pre")).to_contain_text("20000")
    slow = [nodes.binary, "sql", "--timeout", "2m", "select count(*) from generate_series(1, 100000000000)"]
    with subprocess.Popen(slow, env=os.environ | nodes.variables, stderr=subprocess.PIPE, text=True) as running:
        expect(main).to_contain_text("generate_series")
        picture(page, "jobs")
        page.get_by_role("button", name="Cancel").press("Enter")
        assert "cancel" in running.communicate(timeout=60)[1]
