//! The types that a setting can have.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use toml::de::DeValue;

/// The limit on a duration is longer than any useful timeout,
/// and short enough to add to any clock reading.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// A type that can be read from a TOML value. The error says what is expected.
pub trait Setting: Sized {
    fn from_toml(value: &DeValue) -> Result<Self, String>;
}

fn expected(what: &str, value: &DeValue) -> String {
    match value {
        DeValue::String(_) => format!("must be {what}, without quotes"),
        DeValue::Integer(_) | DeValue::Array(_) => {
            format!("must be {what}, not an {}", value.type_str())
        }
        _ => format!("must be {what}, not a {}", value.type_str()),
    }
}

impl Setting for String {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        match value.as_str().map(str::trim) {
            Some("") => Err("must not be empty".into()),
            Some(text) => Ok(text.to_owned()),
            None => Err(expected("text in quotes", value)),
        }
    }
}

impl Setting for bool {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        let flag = value.as_bool();
        flag.ok_or_else(|| expected("true or false", value))
    }
}

macro_rules! whole_numbers {
    ($($number:ty),*) => {$(
        impl Setting for $number {
            fn from_toml(value: &DeValue) -> Result<Self, String> {
                let digits = value.as_integer().ok_or_else(|| expected("a whole number", value))?;
                Self::from_str_radix(digits.as_str(), digits.radix())
                    .map_err(|_| format!("must be a whole number from 0 to {}", Self::MAX))
            }
        }
    )*};
}
whole_numbers!(u16, u32, u64, usize);

impl Setting for f64 {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        let number = match value {
            DeValue::Float(digits) => digits.as_str().parse().ok(),
            DeValue::Integer(digits) => {
                i64::from_str_radix(digits.as_str(), digits.radix()).ok().map(|whole| whole as f64)
            }
            _ => return Err(expected("a number", value)),
        };
        let finite = number.filter(|number| number.is_finite());
        finite.ok_or_else(|| "must be a finite number".into())
    }
}

/// A list, or one item standing for a list of one.
impl<T: Setting> Setting for Vec<T> {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        match value.as_array() {
            Some(items) => items.iter().map(|i| T::from_toml(i.get_ref())).collect(),
            None => Ok(vec![T::from_toml(value)?]),
        }
    }
}

/// Names with weights, written `{ "A" = 9, "B" = 1 }`, or one name standing for itself alone.
pub struct Weights(pub Vec<(String, f64)>);

impl Setting for Weights {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        let entries = match value {
            DeValue::String(_) => return Ok(Self(vec![(String::from_toml(value)?, 1.0)])),
            DeValue::Table(entries) => entries,
            _ => return Err(expected(r#"a name, or weights such as { "A" = 9, "B" = 1 }"#, value)),
        };
        let mut weights = Vec::new();
        for (name, weight) in entries {
            let (name, weight) = (name.get_ref().trim(), weight.get_ref());
            if weight.is_table() || name.is_empty() {
                return Err(r#"write each name whole and in quotes, as in "A-3.5" = 9"#.into());
            }
            match f64::from_toml(weight).map_err(|why| format!("the weight of {name:?} {why}"))? {
                weight @ 0.0..=1e9 => weights.push((name.to_owned(), weight)),
                _ => return Err(format!("the weight of {name:?} must be from 0 to 1000000000")),
            }
        }
        let has_weight = weights.iter().any(|(_, weight)| *weight > 0.0);
        has_weight.then_some(Self(weights)).ok_or_else(|| "needs a weight above 0".into())
    }
}

/// A duration must have its unit: a bare 30 is seconds to nginx and milliseconds to HAProxy.
impl Setting for Duration {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        let parsed = value.as_str().map(humantime::parse_duration);
        match parsed {
            Some(Ok(duration)) if duration <= MAX_DURATION => Ok(duration),
            Some(Ok(_)) => Err("must be at most a year".into()),
            _ => Err(r#"must be a time with its unit, such as "500ms", "30s" or "10m""#.into()),
        }
    }
}

impl Setting for SocketAddr {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        match value.as_integer() {
            Some(port) => listen_address(port.as_str()),
            None => listen_address(&String::from_toml(value)?),
        }
    }
}

/// Reads `IP:PORT` or `localhost:PORT`. A port alone is on loopback.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").unwrap_or(text);
    let loopback = port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    loopback.or_else(|_| text.parse()).map_err(|_| {
        format!(r#"{text:?} is not an IP address and port; write "127.0.0.1:8080" for this machine alone, or "0.0.0.0:8080" for every interface"#)
    })
}

/// A number of bytes, written `1048576`, `"1MiB"` or `"1.5 GB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteSize(pub usize);

const UNITS: [(&str, usize); 7] = [
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
    ("MiB", 1 << 20),
    ("MB", 1_000_000),
    ("KiB", 1 << 10),
    ("KB", 1_000),
    ("B", 1),
];

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit = match &text[number.len()..] {
            "" => "B",
            unit => unit,
        };
        let scale = UNITS.iter().find(|(u, _)| u.eq_ignore_ascii_case(unit));
        match (number.trim().parse::<f64>(), scale) {
            (Ok(count), Some((_, scale))) if count >= 0.0 => {
                Ok(Self((count * *scale as f64) as usize))
            }
            _ => Err(format!(r#"{text:?} is not a size such as "64MiB" or "1GB""#)),
        }
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |(_, scale): &&(&str, usize)| self.0.is_multiple_of(*scale);
        let (unit, scale) = UNITS.iter().find(fits).unwrap_or(&("B", 1));
        write!(f, "{}{unit}", self.0 / scale)
    }
}

impl Setting for ByteSize {
    fn from_toml(value: &DeValue) -> Result<Self, String> {
        match value.as_str() {
            Some(text) => text.trim().parse(),
            None => usize::from_toml(value).map(Self),
        }
    }
}
