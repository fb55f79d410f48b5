"""Headless Chromium, and plain requests, for what is served on loopback."""

import os
import re
import shutil
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException

from tests.end_to_end.harness import wait_for

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars
    --window-size=1300,1000"""

# The contrast of each text with what lies behind it, as WCAG defines it. A canvas mixes the layers.
CONTRASTS = """
const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
function light(layers) {
  for (const layer of layers) { pen.fillStyle = layer; pen.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
return [...document.querySelectorAll("body *")].flatMap((node) => {
  const text = [...node.childNodes].find((child) => child.nodeType === 3 && child.data.trim());
  if (!text || !node.checkVisibility()) return [];
  const styles = [];
  for (let at = node; at; at = at.parentElement) styles.unshift(getComputedStyle(at));
  const behind = styles.map((style) => style.backgroundColor);
  const opacity = styles.reduce((all, style) => all * style.opacity, 1);
  const ink = styles.at(-1)[node.tagName === "text" ? "fill" : "color"];
  const faded = `color-mix(in srgb, ${ink} ${100 * opacity}%, transparent)`;
  const ratio = light(behind) / light([...behind, faded]);
  return [[text.data, Math.max(ratio, 1 / ratio)]];
});
"""

# Each pair of lines of text that lie on each other. What scrolls is compared only within its frame.
OVERLAPS = """
const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), lines = [];
while (walker.nextNode()) {
  const text = walker.currentNode, range = new Range();
  if (!text.data.trim() || !text.parentElement.checkVisibility()) continue;
  range.selectNode(text);
  const frame = text.parentElement.closest(".scroll, #place");
  for (const box of range.getClientRects()) lines.push({ text, frame, box });
}
const cross = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]) > 4;
return lines.flatMap((a, at) => lines.slice(0, at)
  .filter((b) => a.text !== b.text && a.frame === b.frame)
  .filter((b) => cross(a.box, b.box, "left", "right") && cross(a.box, b.box, "top", "bottom"))
  .map((b) => [a.text.data, b.text.data]));
"""


def url_of(process):
    return wait_for(lambda: re.search(r"dashboard \w+ at (http://[\d.]+:\d+)", process.output))[1]


def get(url, **headers):
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=30)) as connection:
        connection.request("GET", f"{parts.path}?{parts.query}", headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


class Browser(webdriver.Chrome):
    def __init__(self):
        chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (chromium and driver):
            pytest.skip("Chromium and ChromeDriver are not installed")
        options = webdriver.ChromeOptions()
        options.binary_location = chromium
        options.arguments.extend(FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0))
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        super().__init__(options, webdriver.ChromeService(driver))

    def texts(self, selector):
        """Of each element, with single spaces. Read in one go, since the page keeps changing."""
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.innerText)"
        return [" ".join(text.split()) for text in self.execute_script(script, selector)]

    def shows(self, selector, text):
        try:
            wait_for(lambda: text in " ".join(self.texts(selector)))
        except AssertionError:
            pytest.fail(f"{text!r} is not in {self.texts(selector)}; {self.errors()}")

    def press(self, link):
        def clicked():
            with suppress(IndexError, StaleElementReferenceException):  # the page may be redrawing
                self.find_elements("link text", link)[0].click()
                return True

        wait_for(clicked)

    def faint_texts(self):
        """Those with a contrast below 4.5, in the light or the dark scheme."""
        faint = []
        for scheme in ("dark", "light"):
            feature = {"name": "prefers-color-scheme", "value": scheme}
            self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
            contrasts = self.execute_script(CONTRASTS)
            assert contrasts
            faint += [(scheme, *found) for found in contrasts if found[1] < 4.5]
        return faint

    def assert_readable(self):
        """In both colour schemes, and on a phone."""
        wait_for(lambda: self.faint_texts() == [] and self.execute_script(OVERLAPS) == [], 10)
        with self.as_phone():
            wait_for(lambda: self.fits() and self.execute_script(OVERLAPS) == [], 10)

    @contextmanager
    def as_phone(self):
        screen = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        try:
            yield
        finally:
            self.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def fits(self, selector="html"):
        """Whether it can be seen with no scrolling to the side."""
        script = """const node = document.querySelector(arguments[0]);
            return node.getBoundingClientRect().left + node.scrollWidth <= innerWidth"""
        return self.execute_script(script, selector)

    def errors(self):
        """Since the last call, but for requests to a dashboard that has stopped."""
        return [line["message"] for line in self.get_log("browser") if line["source"] != "network"]
