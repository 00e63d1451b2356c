//! A third party's API, such as OpenAI's or Anthropic's. It is told nothing of the proxy or of who
//! its clients are, and they are told nothing of the operator's account.

use super::profile::EngineProfile;

pub const PROFILE: EngineProfile =
    EngineProfile { owner: Some("hosted"), may_be_scraped: false, ..EngineProfile::UNKNOWN };
