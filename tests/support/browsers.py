"""Headless Chromium and Firefox, each driven through its own debugging protocol on loopback."""

import base64
import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import time

import pytest
from websockets.sync.client import connect

DESKTOP = (1400, 900)
PATIENCE = 120  # seconds, for a machine that is busy with other tests

_RECORD_ERRORS = """() => {
  window.errors = [];
  addEventListener("error", (event) => errors.push(event.message));
  addEventListener("securitypolicyviolation", (event) => errors.push(event.violatedDirective));
}"""
_SCRIPT = """(async () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((node) => node.textContent);
  const click = (selector, text = "") => all(selector).find((node) => node.textContent.includes(text)).click();
  const exhaust = (selector) => { while (all(selector).length) click(selector); };
  const shown = (selector = "#rows .row") => (exhaust("#rows .more"), texts(selector));
  const search = (value, box = "#search") => Object.assign(all(box)[0], { value }).dispatchEvent(new Event("input"));
  const travel = (steps) => new Promise((done) => {
    addEventListener("popstate", () => setTimeout(done), { once: true });
    history.go(steps);
  });
  const seen = {};
  try { STEPS } catch (error) { errors.push(`${error}\\n${error.stack}`); }
  return JSON.stringify({ errors, seen });
})()"""


class Browser:
    """One tab. The keys and the mouse are the browser's own, so focus and hit testing work as for a reader."""

    def __init__(self, socket):
        self._socket, self._ids, self._events = socket, itertools.count(1), []

    def run(self, steps):
        """Runs JavaScript, with the helpers of `_SCRIPT`, and gives what that put in `seen`."""
        result = json.loads(self._evaluate(_SCRIPT.replace("STEPS", steps)))
        assert result["errors"] == []
        return result["seen"]

    def value(self, expression):
        return self.run(f"seen.value = {expression};").get("value")

    def open(self, address, size=DESKTOP):
        """Loads the page afresh, even where only the address's fragment is new."""
        self._navigate("about:blank")
        self._resize(*size)
        self._navigate(address)

    def point(self, selector, *, click=False):
        """Moves the mouse to the middle of an element."""
        seen = self.run(f"""
            const node = all({json.dumps(selector)})[0];
            node.scrollIntoView({{ block: "center" }});
            const box = node.getBoundingClientRect();
            seen.middle = [box.x + box.width / 2, box.y + box.height / 2].map(Math.round);""")
        self._mouse(*seen["middle"], click)

    def _call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        message = json.loads(self._socket.recv(PATIENCE))
        self._events.append(message.get("method"))
        return message


class Chromium(Browser):
    PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
    _KEYS = (("Tab", 9, ""), ("Enter", 13, "\r"), ("ArrowLeft", 37, ""), ("ArrowRight", 39, ""), ("ArrowDown", 40, ""))

    @staticmethod
    def arguments(profile):
        return [
            *("--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={profile}"),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
            *("--host-resolver-rules=MAP * ^NOTFOUND", "--remote-debugging-port=0"),
            *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
            "about:blank",
        ]

    @staticmethod
    def endpoint(address):
        with connect(address, proxy=None, open_timeout=PATIENCE) as socket:
            tab = Browser(socket)._call("Target.createTarget", url="about:blank")["targetId"]
        return f"{address.partition('/browser/')[0]}/page/{tab}"

    def __init__(self, socket):
        super().__init__(socket)
        self._call("Page.enable")
        self._call("Page.addScriptToEvaluateOnNewDocument", source=f"({_RECORD_ERRORS})()")

    def reload(self):
        self._load("Page.reload")

    def press(self, *keys):
        """Each key is a character, or a name such as "Tab"."""
        for key in keys:
            _, code, text = next((named for named in self._KEYS if named[0] == key), (key, 0, key))
            self._call("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, text=text)
            self._call("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    def quit(self):
        self._socket.send(json.dumps({"id": 0, "method": "Browser.close"}))

    def _navigate(self, address):
        self._load("Page.navigate", url=address)

    def _load(self, method, **params):
        self._events.clear()
        self._call(method, **params)
        while "Page.loadEventFired" not in self._events:
            self._receive()

    def _resize(self, width, height):
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def _evaluate(self, script):
        answer = self._call("Runtime.evaluate", expression=script, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"]["value"]

    def _mouse(self, x, y, click):
        self._call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        for event in ("mousePressed", "mouseReleased") * click:
            self._call("Input.dispatchMouseEvent", type=event, x=x, y=y, button="left", clickCount=1)


class Firefox(Browser):
    PROGRAMS = ("firefox-esr", "firefox")
    _KEYS = (("Tab", 0xE004), ("Enter", 0xE007), ("ArrowLeft", 0xE012), ("ArrowRight", 0xE014), ("ArrowDown", 0xE015))

    @staticmethod
    def arguments(profile):
        """With a debugging port, Firefox itself turns off its updates, telemetry and first-run pages."""
        preferences = {
            "network.dns.disabled": True,
            "network.captive-portal-service.enabled": False,
            "network.connectivity-service.enabled": False,
            "dom.ipc.processPrelaunch.enabled": False,
            "fission.autostart": False,  # a new process for each page would double the cost
        }
        lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items()]
        (profile / "user.js").write_text("".join(lines))
        return ["--headless", "--offline", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]

    @staticmethod
    def endpoint(address):
        return f"{address}/session"

    def __init__(self, socket):
        super().__init__(socket)
        self._call("session.new", capabilities={})
        self._tab = self._call("browsingContext.create", type="tab")["context"]
        self._call("script.addPreloadScript", functionDeclaration=_RECORD_ERRORS)

    def reload(self):
        self._call("browsingContext.reload", context=self._tab, wait="complete")

    def press(self, *keys):
        named = {name: chr(code) for name, code in self._KEYS}
        self._act("key", [{"type": way, "value": named.get(key, key)} for key in keys for way in ("keyDown", "keyUp")])

    def screenshot(self):
        return base64.b64decode(self._call("browsingContext.captureScreenshot", context=self._tab)["data"])

    def quit(self):
        self._call("browser.close")

    def _navigate(self, address):
        self._call("browsingContext.navigate", context=self._tab, url=address, wait="complete")

    def _resize(self, width, height):
        self._call("browsingContext.setViewport", context=self._tab, viewport={"width": width, "height": height})

    def _evaluate(self, script):
        answer = self._call("script.evaluate", expression=script, target={"context": self._tab}, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"]["value"]

    def _mouse(self, x, y, click):
        presses = [{"type": way, "button": 0} for way in ("pointerDown", "pointerUp") * click]
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses])

    def _act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._call("input.performActions", context=self._tab, actions=[source])


@contextlib.contextmanager
def started(name, profile):
    """The browser "chromium" or "firefox", with its files in the folder `profile`. The test skips if it is absent."""
    kind = {"chromium": Chromium, "firefox": Firefox}[name]
    program = next(filter(None, map(shutil.which, kind.PROGRAMS)), None)
    if program is None:
        pytest.skip(f"{name} is not on PATH")
    log = profile / "log"
    with log.open("w") as output:
        command, home = [program, *kind.arguments(profile)], {"HOME": str(profile)}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | home)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (listening := re.search(r"listening on (ws://\S+)\n", said := log.read_text(errors="replace"))):
            assert process.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.05)
        address = kind.endpoint(listening[1])
        with connect(address, proxy=None, open_timeout=PATIENCE, max_size=None, ping_interval=None) as socket:
            browser = kind(socket)
            yield browser
            browser.quit()
            process.wait(PATIENCE)
    finally:
        process.kill()
        process.wait()
