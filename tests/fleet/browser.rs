//! Headless Chromium, driven over WebDriver.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Process, client, eventually};

const FLAGS: &str = include_str!("chromium-flags.txt");

/// Where an element is in the window, in pixels.
#[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
pub struct ScreenRect {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
}

pub struct Browser {
    driver: Process,
    url: String,
    _profile: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut command = Command::new("chromedriver");
        // The driver gets its own process group, so that the browser's processes can be ended with
        // it.
        let driver =
            Process::spawn(command.arg("--port=0").env("TMPDIR", profile.path()).process_group(0));
        let port = driver.word_after("started successfully on port ").await;
        let url = format!("http://127.0.0.1:{}/session", port.trim_end_matches('.'));
        let mut browser = Self { driver, url, _profile: profile };

        let mut flags: Vec<_> = FLAGS.lines().collect();
        // Chromium refuses to start as root with its sandbox.
        flags.extend(geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn open(&self, url: &str) {
        self.call("/url", json!({"url": url})).await;
    }

    /// The text of each visible element that `selector` matches.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let script = "return [...document.querySelectorAll(arguments[0])]
            .filter((element) => element.checkVisibility()).map((element) => element.textContent)";
        serde_json::from_value(self.run(script, selector).await).unwrap()
    }

    pub async fn rect(&self, selector: &str) -> ScreenRect {
        let script = "return document.querySelector(arguments[0]).getBoundingClientRect()";
        serde_json::from_value(self.run(script, selector).await).unwrap()
    }

    /// Whether both ends of the element are on screen and uncovered.
    pub async fn is_in_view(&self, selector: &str) -> bool {
        let script = "const element = document.querySelector(arguments[0]);
            const { left, right, top, bottom } = element.getBoundingClientRect();
            return [left + 2, right - 2].every((x) =>
                element.contains(document.elementFromPoint(x, (top + bottom) / 2)))";
        self.run(script, selector).await == true
    }

    pub async fn run(&self, script: &str, argument: &str) -> Value {
        self.call("/execute/sync", json!({"script": script, "args": [argument]})).await
    }

    /// Resizes through DevTools, since a window cannot be made as narrow as a phone.
    pub async fn resize(&self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        let command = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": size});
        self.call("/goog/cdp/execute", command).await;
    }

    /// Moves the mouse to the middle of `rect`, and clicks whatever is there `clicks` times.
    pub async fn point_at(&self, rect: ScreenRect, clicks: u32) {
        let [x, y] = [rect.x + rect.width / 2.0, rect.y + rect.height / 2.0];
        let presses = (1..=clicks).flat_map(|n| [("mousePressed", n), ("mouseReleased", n)]);
        for (kind, count) in [("mouseMoved", 0)].into_iter().chain(presses) {
            let button = if count > 0 { "left" } else { "none" };
            let event =
                json!({"type": kind, "x": x, "y": y, "button": button, "clickCount": count});
            let command = json!({"cmd": "Input.dispatchMouseEvent", "params": event});
            self.call("/goog/cdp/execute", command).await;
        }
    }

    pub async fn wait_for_start(&self, selector: &str, start: &str) {
        let what = format!("{selector} starts with {start:?}");
        eventually(&what, async || self.texts(selector).await.concat().starts_with(start)).await;
    }

    pub async fn wait_for(&self, selector: &str, texts: &[&str]) {
        let what = format!("{selector} shows {texts:?}");
        eventually(&what, async || self.texts(selector).await == texts).await;
    }

    pub async fn click(&self, selector: &str) {
        self.call(&format!("/element/{}/click", self.element(selector).await), json!({})).await;
    }

    pub async fn type_into(&self, selector: &str, text: &str) {
        let path = format!("/element/{}/value", self.element(selector).await);
        self.call(&path, json!({"text": text})).await;
    }

    /// Script errors, failed loads and refusals by the page's content security policy.
    pub async fn errors(&self) -> Value {
        self.call("/se/log", json!({"type": "browser"})).await
    }

    async fn element(&self, selector: &str) -> String {
        let found =
            self.call("/element", json!({"using": "css selector", "value": selector})).await;
        found.as_object().unwrap().values().next().unwrap().as_str().unwrap().to_owned()
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        let response =
            client().post(format!("{}{path}", self.url)).json(&body).send().await.unwrap();
        let (status, mut answer): (_, Value) = (response.status(), response.json().await.unwrap());
        assert_eq!(status, 200, "{path}: {}", answer["value"]["message"]);
        answer["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.driver.pid() as i32), Signal::SIGKILL);
    }
}
