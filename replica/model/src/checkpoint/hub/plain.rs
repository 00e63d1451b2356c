//! Downloads a file over plain HTTP. The hub's Rust client cannot be told to leave Xet alone, and
//! on its own plain path it caches an error page as if it were the file.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::RANGE;
use reqwest::redirect::Policy;
use sha2::{Digest, Sha256};

use super::progress::Bar;
use super::{STALL_TIMEOUT, is_plain, is_set};

/// Attempts in a row that may bring no new byte.
const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: std::time::Duration = std::time::Duration::from_millis(200);
const MAX_REDIRECTS: usize = 10;

pub struct PlainClient {
    token: Option<String>,
    /// Stops at a redirect to the storage, since the hub's own answer describes the file.
    describing: Client,
    downloading: Client,
}

pub struct Blob {
    url: String,
    /// Its name in the cache.
    etag: String,
    size: Option<u64>,
    pub is_in_xet: bool,
}

impl Blob {
    /// The ETag of a large file is its SHA-256.
    fn check(&self, mut file: &File, size: u64) -> Result<()> {
        let expected = self.size.unwrap_or(size);
        ensure!(size == expected, "{size} bytes came, and the hub announced {expected}");
        if self.etag.len() != 2 * Sha256::output_size() {
            return Ok(());
        }
        file.rewind()?;
        let (mut reader, mut hasher) = (BufReader::with_capacity(1 << 20, file), Sha256::new());
        while let piece @ [_, ..] = reader.fill_buf()? {
            let length = piece.len();
            hasher.update(piece);
            reader.consume(length);
        }
        let digest: String = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        ensure!(digest == self.etag, "the file came with another SHA-256 than the hub announced");
        Ok(())
    }
}

impl PlainClient {
    pub fn new() -> Result<Self> {
        let within_hub = Policy::custom(|attempt| {
            let is_hub = attempt.url().origin() == attempt.previous()[0].origin();
            let goes_on = is_hub && attempt.previous().len() < MAX_REDIRECTS;
            if goes_on { attempt.follow() } else { attempt.stop() }
        });
        let client = |policy| Client::builder().timeout(STALL_TIMEOUT).redirect(policy).build();
        Ok(Self {
            token: token(),
            describing: client(within_hub)?,
            downloading: client(Policy::limited(MAX_REDIRECTS))?,
        })
    }

    /// `None` if the hub has no such file, or does not allow it.
    pub fn find(&self, url: String) -> Result<Option<Blob>> {
        let ask = || {
            let response = self.authorize(self.describing.head(&url)).send()?;
            let is_final = matches!(response.status().as_u16(), 401 | 403 | 404);
            Ok((!is_final).then(|| response.error_for_status()).transpose()?)
        };
        let Some(response) = retry(ask, || 0)? else { return Ok(None) };
        let header = |name| response.headers().get(name)?.to_str().ok();
        let etag = header("x-linked-etag").or(header("etag")).context("the hub gave no ETag")?;
        let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
        ensure!(is_plain(&etag) && !etag.contains('/'), "the hub gave a strange ETag");
        let own_size = header("content-length").filter(|_| response.status().is_success());
        let size = header("x-linked-size").or(own_size).and_then(|size| size.parse().ok());
        Ok(Some(Blob { url, etag, size, is_in_xet: header("x-xet-hash").is_some() }))
    }

    /// Goes on from where an earlier download stopped.
    pub fn download(
        &self,
        blob: &Blob,
        blobs: &Path,
        locks: &Path,
        bar: Option<Bar>,
    ) -> Result<()> {
        let lock = File::create(locks.join(format!("{}.lock", blob.etag)))?;
        lock.lock()?;
        let whole = blobs.join(&blob.etag);
        if whole.exists() {
            return Ok(());
        }
        fs::create_dir_all(blobs)?;
        // Not `.incomplete`: Xet may leave a file of that name with holes in it.
        let partial = blobs.join(format!("{}.partial", blob.etag));
        let file = File::options().create(true).read(true).append(true).open(&partial)?;
        let bar = bar.inspect(|bar| bar.start(blob.size.unwrap_or(0)));
        let bar = bar.map_or_else(ProgressBar::hidden, |bar| bar.0);
        retry(|| self.append(blob, &file, &bar), || file.metadata().map_or(0, |file| file.len()))?;
        Ok(fs::rename(partial, whole)?)
    }

    fn append(&self, blob: &Blob, mut file: &File, bar: &ProgressBar) -> Result<()> {
        let have = file.seek(SeekFrom::End(0))?;
        let mut request = self.authorize(self.downloading.get(&blob.url));
        if have > 0 && blob.size.is_some_and(|size| have < size) {
            request = request.header(RANGE, format!("bytes={have}-"));
        }
        // The storage's address holds a signature, which is not for logs.
        let response = request.send().and_then(|response| response.error_for_status());
        let mut response = response.map_err(reqwest::Error::without_url)?;
        let kept = if response.status() == StatusCode::PARTIAL_CONTENT { have } else { 0 };
        file.set_len(kept)?;
        bar.set_position(kept);
        let size = kept + std::io::copy(&mut response, &mut bar.wrap_write(file))?;
        // What ended without an error and is not the file, such as an error page, is no start of it.
        blob.check(file, size).or_else(|error| {
            file.set_len(0)?;
            Err(error)
        })
    }

    fn authorize(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }
}

/// A failure is not counted if it took `progress` further than it has been.
fn retry<T>(attempt: impl Fn() -> Result<T>, progress: impl Fn() -> u64) -> Result<T> {
    let (mut failures, mut furthest) = (0, progress());
    loop {
        let result = attempt();
        failures = if progress() > furthest { 0 } else { failures + 1 };
        furthest = furthest.max(progress());
        if result.is_ok() || failures == ATTEMPTS {
            return result;
        }
        std::thread::sleep(RETRY_PAUSE * 2u32.pow(failures));
    }
}

fn token() -> Option<String> {
    let file = std::env::var_os("HF_TOKEN_PATH").map(PathBuf::from);
    let files = file.into_iter().chain([hf_hub::hf_home().join("token")]);
    let saved = files.flat_map(fs::read_to_string);
    let tokens = std::env::var("HF_TOKEN").into_iter().chain(saved);
    let token = tokens.map(|token| token.trim().to_owned()).find(|token| !token.is_empty());
    token.filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}
