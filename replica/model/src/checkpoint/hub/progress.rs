//! Shows a download of weights: as a bar on a terminal, and as one line in a log.

use std::io::IsTerminal;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};

pub struct Bar(pub ProgressBar);

impl Bar {
    /// `None` for a file that is too small to wait for.
    pub fn of(name: &str) -> Option<Self> {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let style = ProgressStyle::with_template(template).ok()?;
        let bar = || ProgressBar::no_length().with_style(style).with_message(name.to_owned());
        name.ends_with(".safetensors").then(|| Self(bar()))
    }

    pub fn start(&self, bytes: u64) {
        self.0.set_length(bytes);
        if !std::io::stderr().is_terminal() {
            tracing::info!("downloading {} ({})", self.0.message(), DecimalBytes(bytes));
        }
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.start(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => self.0.set_position(*bytes_completed),
            _ => {}
        }
    }
}
