"""Chromium, and what a reader does in it."""

import contextlib
import os
import shutil
import socket
import tempfile

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

DESKTOP, PHONE = 1400, 390


def missing():
    return not (shutil.which("chromium") and shutil.which("chromedriver"))


@contextlib.contextmanager
def started():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.timeouts = {"script": 120_000}
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # The browser's own errands go to a port of ours that is never listened on.
    with socket.socket() as dead_end, tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        dead_end.bind(("127.0.0.1", 0))
        for flag in (
            *("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "disable-background-networking"),
            *(f"user-data-dir={scratch}", f"proxy-server=127.0.0.1:{dead_end.getsockname()[1]}"),
            "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ):
            options.add_argument(f"--{flag}")
        # It keeps a socket in TMPDIR, and a socket's path must be short.
        service = webdriver.ChromeService(shutil.which("chromedriver"), env=os.environ | {"TMPDIR": scratch})
        with webdriver.Chrome(options, service) as chrome:
            yield Reader(chrome)


class Reader:
    def __init__(self, chrome):
        self.chrome, self.js = chrome, chrome.execute_script

    def screen(self, width, scheme="light", height=None, scale=1):
        size = {"width": width, "height": height or (844 if width < 500 else 900), "mobile": width < 500}
        self.chrome.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size | {"deviceScaleFactor": scale})
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.chrome.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def open(self, page, address=""):
        """A page that is open already is not loaded again."""
        if self.chrome.current_url.partition("#")[0] == page.as_uri():
            self.js("history.pushState(null, '', arguments[0] || '#'); return show()", address)
        else:
            self.chrome.get(page.as_uri() + address)
        self.settle()

    def reload(self):
        self.chrome.refresh()
        self.settle()

    def until(self, condition):
        return WebDriverWait(self.chrome, 120, 0.02).until(lambda _: condition())

    def settle(self):
        self.until(lambda: self.js("return document.body.dataset.shown === location.hash"))

    def find(self, selector, text=""):
        script = "return [...document.querySelectorAll(arguments[0])].find(it => it.textContent.includes(arguments[1]))"
        found = self.js(script, selector, text)
        assert found, f"no {selector} with {text!r}"
        self.js("arguments[0].scrollIntoView({block: 'center'})", found)
        return found

    def follow(self, selector, text=""):
        """Clicks with the mouse, as a chart needs, and waits for the view that this leads to."""
        before, target = self.address, self.find(selector, text)
        webdriver.ActionChains(self.chrome, 0).move_to_element(target).pause(0.1).click().perform()
        self.until(lambda: self.address != before)
        self.settle()

    @property
    def address(self):
        return self.js("return location.hash")

    def texts(self, selector):
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter(each => each.getClientRects().length).map(each => each.innerText ?? each.textContent)"""
        return [" ".join(text.split()) for text in self.js(script, selector)]

    def rows(self, title):
        """Of the table whose heading starts so, each as a dict."""
        script = """const table = [...document.querySelectorAll('section.table')]
            .find(each => each.firstChild.textContent.startsWith(arguments[0]));
            return [...table.querySelectorAll('tbody tr')]
            .map(row => Object.fromEntries([...row.cells].map(cell => [cell.dataset.title, cell.textContent])))"""
        return self.js(script, title)

    def facts(self):
        return dict(zip(self.texts("dt"), self.texts("dd"), strict=True))

    def cut_off(self):
        """Text that lies outside the page or its chart."""
        script = """const width = document.body.getBoundingClientRect().right;
            return [...document.querySelectorAll('h1, h2, p, dd, td, nav a, select, .infolayer text, .xtick text')]
            .filter(each => {
                const box = each.getBoundingClientRect(), plot = each.closest('.plot')?.getBoundingClientRect();
                if (!box.width || (width > 800 && each.closest('.wide'))) return false;
                return box.left < (plot?.left ?? 0) - 2 || box.right > (plot?.right ?? width) + 2;
            }).map(each => each.textContent)"""
        return self.js(script)

    def complaints(self):
        return self.chrome.get_log("browser") + self.js(
            "return performance.getEntriesByType('resource').map(it => it.name).filter(it => !it.startsWith('blob:'))"
        )
