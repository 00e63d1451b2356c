//! Value parsers that the commands share.

/// Parses a rate or a speed. The bounds keep every time derived from it within what a `Duration`
/// holds.
pub fn positive(text: &str) -> Result<f64, String> {
    let value = text.parse().ok().filter(|value| (1e-6..=1e9).contains(value));
    value.ok_or_else(|| "expected a number from 0.000001 to 1000000000".into())
}
