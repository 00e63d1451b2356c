//! The flags that choose a workload.

use std::path::PathBuf;

use clap::value_parser;

use super::generated::{self, WorkloadKind};
use super::{MAX_TOKENS, Workload};

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Workload")]
pub struct WorkloadArgs {
    /// The kind of requests to generate
    #[arg(long, value_enum, default_value_t = WorkloadKind::Random)]
    pub workload: WorkloadKind,
    /// Replay a Mooncake (JSON lines) or Azure (CSV) trace, or a ShareGPT (JSON) file
    #[arg(long, value_name = "FILE", visible_alias = "dataset")]
    #[arg(conflicts_with_all = ["workload", "input_tokens", "output_tokens", "prefix_tokens"])]
    pub trace: Option<PathBuf>,
    /// How many requests to send [default: all of a file]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub requests: Option<u32>,
    /// New prompt tokens in a request; the mean, in chat and agent [default: 1024, 200, 1500]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_TOKENS)))]
    pub input_tokens: Option<u32>,
    /// Tokens in an answer; the mean, in chat and agent [default: 128, 300, 150]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_TOKENS)))]
    pub output_tokens: Option<u32>,
    /// Tokens of shared system prompt before the input [default: 0, 1000, 8000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(MAX_TOKENS)))]
    pub prefix_tokens: Option<u32>,
    /// Runs with equal seeds send equal prompts, which a server may still have cached
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

impl WorkloadArgs {
    fn profile(&self) -> generated::WorkloadProfile {
        let mut profile = self.workload.profile();
        profile.input_tokens = self.input_tokens.unwrap_or(profile.input_tokens);
        profile.output_tokens = self.output_tokens.unwrap_or(profile.output_tokens);
        profile.prefix_tokens = self.prefix_tokens.unwrap_or(profile.prefix_tokens);
        profile
    }

    /// The defaults apply where the flags name no count or seed.
    pub fn load(&self, default_requests: usize, default_seed: u64) -> anyhow::Result<Workload> {
        let requests = self.requests.map(|requests| requests as usize);
        let seed = self.seed.unwrap_or(default_seed);
        let Some(path) = &self.trace else {
            let requests = requests.unwrap_or(default_requests);
            let mut workload = generated::generate(&self.profile(), requests, seed);
            workload.truncate(requests);
            return Ok(workload);
        };
        let mut workload = Workload::read(path, seed)?;
        workload.truncate(requests.unwrap_or(usize::MAX));
        Ok(workload)
    }
}
