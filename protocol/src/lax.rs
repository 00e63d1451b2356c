//! Reads a request's field with the coercions of pydantic's lax mode, as vLLM does.
//!
//! The proxy and the replica must read a field alike, or a continued stream would get different
//! limits from the stream that broke.

use serde::Deserialize;

/// Deserialises one JSON value. A count may be written `100.0`, and a number or boolean in quotes.
pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Option<T> {
    serde_json::from_str(json).ok().or_else(|| {
        let bare = json.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(json);
        match bare.parse::<f64>() {
            Ok(number) if number.fract() == 0.0 && number.abs() < 2f64.powi(53) => {
                T::deserialize(serde_json::Value::from(number as i64)).ok()
            }
            Err(_) if !matches!(bare, "true" | "false") => None,
            _ => serde_json::from_str(bare).ok(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_may_be_floats_or_quoted_and_nothing_else_may() {
        for count in ["100", "100.0", "1e2", r#""100""#, r#""100.00""#] {
            assert_eq!(parse::<u64>(count), Some(100), "{count}");
        }
        assert_eq!(parse::<u64>(r#""9007199254740993""#), Some(9_007_199_254_740_993));
        assert_eq!(parse::<f32>(r#""0.5""#), Some(0.5));
        assert_eq!(parse::<bool>(r#""true""#), Some(true));
        assert_eq!(parse::<&str>(r#""3""#), Some("3"));
        assert_eq!(parse::<u64>("0.5"), None);
        assert_eq!(parse::<f32>(r#""NaN""#), None);
        assert_eq!(parse::<Vec<u64>>(r#""[3]""#), None);
    }
}
