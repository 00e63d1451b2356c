//! An entry of `routes`: a further method and path that the proxy passes to upstreams.

use std::str::FromStr;

use http::uri::PathAndQuery;

const METHODS: [&str; 5] = ["GET", "POST", "PUT", "PATCH", "DELETE"];

#[derive(Debug, Clone, PartialEq)]
pub struct CustomRoute {
    pub method: &'static str,
    pub path: String,
}

impl FromStr for CustomRoute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [method, path] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("{text:?} must be a method and a path, such as \"POST /predict\""));
        };
        let Some(method) = METHODS.into_iter().find(|it| it.eq_ignore_ascii_case(method)) else {
            return Err(format!("{text:?} must start with one of {}", METHODS.join(", ")));
        };
        let is_path = path.parse::<PathAndQuery>().is_ok_and(|parsed| parsed.path() == path);
        if !is_path || !path.starts_with('/') || path.contains(['*', '{']) {
            return Err(format!(
                "{text:?} must have one exact path that starts with /, with no query or wildcard"
            ));
        }
        Ok(Self { method, path: path.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_is_a_method_and_one_exact_path() {
        let expected = CustomRoute { method: "POST", path: "/predict".into() };
        assert_eq!(" post  /predict ".parse(), Ok(expected));
        for wrong in ["/predict", "SEND /a", "POST a", "POST /a?b", "POST /a/*", "GET /a/{id}"] {
            assert!(wrong.parse::<CustomRoute>().unwrap_err().contains(wrong), "{wrong}");
        }
    }
}
