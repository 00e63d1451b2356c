//! A request's top-level JSON fields, each parsed when asked for, so that errors can name it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Debug;
use std::ops::RangeBounds;

use plimsoll_protocol::json::{self, MAX_DEPTH};
use plimsoll_protocol::{ApiError, lax, strip_bom};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::inference::{abbreviate, unsupported};

/// A parsed value takes tens of times the two bytes that it may take in the body.
const MAX_VALUES: usize = 2_000_000;

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct FieldName<'a>(#[serde(borrow)] Cow<'a, str>);

impl std::borrow::Borrow<str> for FieldName<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

pub struct BodyFields<'a>(HashMap<FieldName<'a>, &'a RawValue>);

impl<'a> BodyFields<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, ApiError> {
        let body = strip_bom(body);
        check_size(body)?;
        let fields = serde_json::from_slice(body).map_err(|error| {
            ApiError::new(400, abbreviate(format!("The body is not a JSON object: {error}")))
        })?;
        Ok(Self(fields))
    }

    /// The field's JSON as it was written. Every method treats null as absent.
    pub fn raw(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).map(|raw| raw.get()).filter(|raw| *raw != "null")
    }

    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let Some(raw) = self.raw(name) else { return Ok(None) };
        if let Some(value) = lax::parse(raw) {
            return Ok(Some(value));
        }
        // A second, slower parse finds the path of the part at fault.
        let parsed = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(raw));
        parsed.map(Some).map_err(|error| {
            let path = match error.path().to_string() {
                path if path == "." => String::new(),
                path if path.starts_with('[') => path,
                path => format!(".{path}"),
            };
            // serde's line and column count from the field's start, which would mislead the client.
            let reason = error.inner().to_string();
            let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
            ApiError::invalid(name, abbreviate(format!("`{name}{path}` is not valid: {reason}.")))
        })
    }

    pub fn require<T: Deserialize<'a>>(&self, name: &str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| ApiError::invalid(name, format!("`{name}` is required.")))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool, ApiError> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    pub fn in_range<T: Deserialize<'a> + PartialOrd + Debug>(
        &self,
        name: &str,
        range: impl RangeBounds<T>,
    ) -> Result<Option<T>, ApiError> {
        use std::ops::Bound::{Excluded, Included, Unbounded};
        let value = match self.get(name)? {
            Some(value) if !range.contains(&value) => value,
            value => return Ok(value),
        };
        let low = match range.start_bound() {
            Included(low) => Some(format!("at least {low:?}")),
            Excluded(low) => Some(format!("above {low:?}")),
            Unbounded => None,
        };
        let high = match range.end_bound() {
            Included(high) => Some(format!("at most {high:?}")),
            Excluded(high) => Some(format!("below {high:?}")),
            Unbounded => None,
        };
        let bounds = low.into_iter().chain(high).collect::<Vec<_>>().join(" and ");
        Err(ApiError::invalid(name, format!("`{name}` must be {bounds}, not {value:?}.")))
    }

    /// Reads one string, or a list of at most `limit` of them.
    pub fn strings(&self, name: &str, limit: usize) -> Result<Vec<String>, ApiError> {
        if self.raw(name).is_some_and(|raw| raw.starts_with('"')) {
            return Ok(vec![self.require(name)?]);
        }
        self.list(name, limit)
    }

    pub fn list<T: Deserialize<'a>>(&self, name: &str, limit: usize) -> Result<Vec<T>, ApiError> {
        let items: Vec<T> = self.get(name)?.unwrap_or_default();
        if items.len() > limit {
            let message = format!("`{name}` has {} items, and the limit is {limit}.", items.len());
            return Err(ApiError::invalid(name, message));
        }
        Ok(items)
    }

    /// Refuses each listed field unless it is absent, empty, false or has the neutral value listed.
    pub fn refuse(&self, listed: &[(&str, &str)]) -> Result<(), ApiError> {
        for (name, neutral) in listed {
            let Some(value) = self.get::<Value>(name)? else { continue };
            let changes_nothing = match &value {
                Value::Array(items) => items.is_empty(),
                Value::Object(entries) => entries.is_empty(),
                Value::Bool(on) => neutral.parse().unwrap_or(false) == *on,
                Value::Number(number) => neutral.parse().ok() == number.as_f64(),
                Value::String(text) => text == neutral,
                Value::Null => true,
            };
            if !changes_nothing {
                return Err(unsupported(name, &format!("`{name}`")));
            }
        }
        Ok(())
    }
}

/// Refuses a body that is too deep or too wide to parse, before anything is allocated for it.
fn check_size(body: &[u8]) -> Result<(), ApiError> {
    match json::count_values(body) {
        Ok(..=MAX_VALUES) => Ok(()),
        Ok(_) => Err(ApiError::new(400, format!("The JSON has over {MAX_VALUES} values."))),
        Err(_) => Err(ApiError::new(400, format!("The JSON is nested over {MAX_DEPTH} deep."))),
    }
}
