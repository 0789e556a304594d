"""A page in headless Chromium that may reach nothing outside this machine."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

# Chrome first: Ubuntu's Chromium is a snap, which cannot read the tests' temporary files.
BROWSERS = ["google-chrome", "chromium", "chromium-browser"]
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def _is_local(url):
    parts = urlsplit(url)
    return parts.scheme in ("file", "data", "blob") or parts.hostname == "127.0.0.1"


@contextmanager
def chromium_page(**context_options):
    """Yield a Playwright page. Options, such as `viewport`, go to its browser context.

    `page.outside_requests` lists the URLs that were refused, and `page.errors` the uncaught
    exceptions and console errors.
    """
    chromium = next(filter(None, map(shutil.which, BROWSERS)), None)
    if chromium is None:
        if "CI" in os.environ:
            pytest.fail("There is no chromium on PATH, and CI must run the browser tests.")
        pytest.skip("There is no chromium on PATH.")
    outside_requests, errors = [], []

    def refuse(route):
        outside_requests.append(route.request.url)
        route.abort()

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser,
    ):
        context = browser.new_context(**context_options)
        context.route(lambda url: not _is_local(url), refuse)
        page = context.new_page()
        page.outside_requests, page.errors = outside_requests, errors
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
