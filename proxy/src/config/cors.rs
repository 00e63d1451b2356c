//! The `[cors]` section: the origins whose web pages may call the proxy.

use std::str::FromStr;

use url::Url;

#[derive(Debug, Clone, PartialEq)]
pub enum AllowedOrigin {
    Any,
    /// As a browser writes it in `Origin`.
    Exact(String),
}

impl AllowedOrigin {
    pub fn matches(&self, origin: &[u8]) -> bool {
        match self {
            Self::Any => true,
            Self::Exact(exact) => exact.as_bytes().eq_ignore_ascii_case(origin),
        }
    }
}

impl FromStr for AllowedOrigin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text == "*" {
            return Ok(Self::Any);
        }
        if text.contains('*') {
            return Err(format!(
                "{text:?} has a wildcard; list each origin, or write \"*\" for all"
            ));
        }
        let url = Url::parse(text).ok();
        // Apps have schemes of their own, such as `tauri://`, for which `Url::origin` gives nothing.
        let origin = url.as_ref().and_then(|url| {
            let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
            Some(format!("{}://{}{port}", url.scheme(), url.host_str()?))
        });
        match origin.zip(url) {
            Some((origin, url)) if url.as_str().trim_end_matches('/') == origin => {
                Ok(Self::Exact(origin))
            }
            Some((origin, _)) => {
                Err(format!("an origin is a scheme and a host alone; did you mean {origin:?}?"))
            }
            None => Err(format!("{text:?} is not an origin, such as \"https://chat.example.com\"")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_read_as_a_browser_would_send_it() {
        for (written, sent) in [
            (" HTTPS://Chat.Example.com:443/ ", "https://chat.example.com"),
            ("http://localhost:3000", "http://localhost:3000"),
            ("http://[::1]:3000", "http://[::1]:3000"),
            ("https://bücher.example", "https://xn--bcher-kva.example"),
            ("tauri://localhost", "tauri://localhost"),
        ] {
            assert_eq!(written.parse(), Ok(AllowedOrigin::Exact(sent.into())));
        }
        for wrong in
            ["example.com", "localhost:3000", "null", "https://*.example.com", "https://a/b"]
        {
            assert!(wrong.parse::<AllowedOrigin>().is_err(), "{wrong}");
        }
    }
}
