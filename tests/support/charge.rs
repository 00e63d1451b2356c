//! What the proxy's usage gains by one request.

use serde_json::Value;

use super::{Proxy, eventually};

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Charge {
    pub prompt: u64,
    pub cached: u64,
    pub output: u64,
    pub is_estimate: bool,
}

impl Charge {
    pub const fn exact(prompt: u64, cached: u64, output: u64) -> Self {
        Self { prompt, cached, output, is_estimate: false }
    }
}

impl Proxy {
    pub async fn usage(&self) -> Value {
        serde_json::from_str(&self.admin_text("/usage").await).unwrap()
    }

    /// Runs `request`, which must end the only request that the usage lacks.
    pub async fn charge_for<T>(&self, request: impl Future<Output = T>) -> (T, Charge) {
        let before = self.usage().await["total"].take();
        let result = request.await;
        let is_counted = async || self.usage().await["total"]["requests"] != before["requests"];
        eventually("the request is counted", is_counted).await;
        let after = self.usage().await["total"].take();
        let gain = |name: &str| after[name].as_u64().unwrap() - before[name].as_u64().unwrap();
        assert_eq!(gain("requests"), 1);
        let charge = Charge {
            prompt: gain("prompt_tokens"),
            cached: gain("cached_tokens"),
            output: gain("output_tokens"),
            is_estimate: gain("estimated_requests") > 0,
        };
        (result, charge)
    }
}
