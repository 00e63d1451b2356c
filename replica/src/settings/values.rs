//! The kinds of value that options take. A kind checks a flag and a TOML key by the same rule.

use std::path::PathBuf;

use plimsoll_settings::Table;

/// An option that is off unless its flag is given or its key is true.
pub fn switch(table: &mut Table, key: &'static str) -> Option<bool> {
    table.get(key)
}

pub fn existing_path(table: &mut Table, key: &'static str) -> Option<PathBuf> {
    table.file(key, |path| path.metadata().map(|_| path))
}

pub mod count {
    use super::Table;

    pub fn from_flag(text: &str) -> anyhow::Result<usize> {
        check(text.parse()?)
    }

    pub fn from_file(table: &mut Table, key: &'static str) -> Option<usize> {
        table.check(key, check)
    }

    fn check(number: u32) -> anyhow::Result<usize> {
        anyhow::ensure!(number > 0, "must be at least 1");
        Ok(number as usize)
    }
}

/// Unlike a count, it may be 0.
pub mod queue_length {
    use clap::builder::TypedValueParser;

    use super::Table;

    pub fn from_flag() -> impl TypedValueParser<Value = usize> {
        clap::value_parser!(u32).map(|number| number as usize)
    }

    pub fn from_file(table: &mut Table, key: &'static str) -> Option<usize> {
        table.get(key).map(|number: u32| number as usize)
    }
}

pub mod fraction {
    use super::Table;

    pub fn from_flag(text: &str) -> anyhow::Result<f64> {
        check(text.parse()?)
    }

    pub fn from_file(table: &mut Table, key: &'static str) -> Option<f64> {
        table.check(key, check)
    }

    fn check(number: f64) -> anyhow::Result<f64> {
        anyhow::ensure!(number > 0.0 && number <= 1.0, "must be above 0 and at most 1");
        Ok(number)
    }
}

pub mod timeout {
    use std::time::Duration;

    use super::Table;

    pub fn from_flag(text: &str) -> anyhow::Result<Duration> {
        check(humantime::parse_duration(text)?)
    }

    pub fn from_file(table: &mut Table, key: &'static str) -> Option<Duration> {
        table.check(key, check)
    }

    fn check(time: Duration) -> anyhow::Result<Duration> {
        let in_range = !time.is_zero() && time <= Duration::from_hours(24);
        anyhow::ensure!(in_range, "must be above 0 and at most 24h");
        Ok(time)
    }
}
