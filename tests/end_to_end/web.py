"""Headless Chromium, and plain requests, for what is served on loopback."""

import os
import shutil
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from selenium import webdriver

from tests.end_to_end.harness import wait_for

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars
    --window-size=1300,1000"""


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
        wait_for(lambda: text in " ".join(self.texts(selector)))

    def errors(self):
        """Since the last call, but for requests to a dashboard that has stopped."""
        return [line["message"] for line in self.get_log("browser") if line["source"] != "network"]
