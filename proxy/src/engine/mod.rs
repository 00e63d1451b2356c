//! What the proxy knows of each inference engine that an upstream may run.
//!
//! Each engine has one file, which fills in an [`EngineProfile`] and is listed in `ENGINES`.
//! Code elsewhere asks the profile what an engine does, and never which engine it is.

mod error;
mod hosted;
mod llama_cpp;
mod ollama;
mod plimsoll;
mod profile;
mod prometheus;
mod sglang;
mod tgi;
mod vllm;

use std::borrow::Cow;

use plimsoll_routing::EngineGauges;
use serde_json::Value;

pub use error::ErrorCause;
use error::ErrorFields;
pub use profile::{EngineProfile, LoadRoute, NativeRoute, StreamUsage};

static ENGINES: &[EngineProfile] = &[
    hosted::PROFILE,
    vllm::PROFILE,
    plimsoll::PROFILE,
    sglang::PROFILE,
    llama_cpp::PROFILE,
    ollama::PROFILE,
    tgi::PROFILE,
];

/// Where health is read, before the engine is known. The first path that an upstream has decides.
/// `/ready` is first because it turns 503 while a server drains, and because SGLang's `/health`
/// generates a token. Some servers have only the model list.
pub const HEALTH_PATHS: [&str; 3] = ["/ready", "/health", "/v1/models"];

/// The engine that an upstream runs, as its model list says. The default is [`Self::UNKNOWN`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EngineKind(Option<u8>);

impl EngineKind {
    /// An engine that does not name itself, or a proxy in front of several.
    pub const UNKNOWN: Self = Self(None);
    /// A third party's API, which is known by its routes and not by its model cards.
    pub const HOSTED: Self = Self(Some(0));

    /// The engine whose model cards have this `owned_by`.
    pub fn from_owner(owned_by: &str) -> Self {
        let index = ENGINES.iter().position(|engine| engine.owner == Some(owned_by));
        Self(index.map(|index| index as u8))
    }

    /// The engine that a model card names.
    pub fn of_card(card: &Value) -> Self {
        card["owned_by"].as_str().map_or(Self::UNKNOWN, Self::from_owner)
    }

    /// A number for each known engine, for the router.
    pub fn id(self) -> Option<u8> {
        self.0
    }

    /// Whether the upstream's model cards name no engine.
    pub fn is_nameless(self) -> bool {
        self == Self::UNKNOWN || self == Self::HOSTED
    }

    pub fn name(self) -> &'static str {
        self.profile().owner.unwrap_or("unknown")
    }

    pub fn profile(self) -> &'static EngineProfile {
        self.0.map_or(&EngineProfile::UNKNOWN, |index| &ENGINES[usize::from(index)])
    }

    /// Where load may be read, best first. `/load` is always first, because a proxy in front of the
    /// engine answers only that. An unknown engine is asked on every engine's route, and a hosted
    /// API on none.
    pub fn load_routes(self) -> Vec<LoadRoute> {
        let own = self.profile().load_route;
        let others = ENGINES.iter().filter(|_| self == Self::UNKNOWN);
        let guesses = others.filter_map(|engine| engine.load_route);
        let guesses = guesses.map(|route| LoadRoute { wakes_engine: false, ..route });
        let common = (self != Self::HOSTED).then_some(LoadRoute::COMMON);
        common.into_iter().chain(own).chain(guesses).collect()
    }

    /// Whether an upstream with these model cards answers to any model name.
    pub fn ignores_model_name(self, cards: &[Value]) -> bool {
        (self.profile().ignores_model_name)(cards)
    }

    /// An upstream whose model list has not been read yet may be one of ours.
    pub fn may_write_resume_points(self) -> bool {
        self == Self::UNKNOWN || self.profile().writes_resume_points
    }

    /// Whether this engine may have the native route at `path`. An unknown one may have any.
    pub fn may_serve(self, path: &str) -> bool {
        self == Self::UNKNOWN || self.profile().routes.iter().any(|route| route.path == path)
    }
}

/// The native route at `path`, if any engine has one.
pub fn native_route(path: &str) -> Option<&'static NativeRoute> {
    ENGINES.iter().flat_map(|engine| engine.routes).find(|route| route.path == path)
}

/// The names besides its `id` that an engine takes for the model on this card.
pub fn aliases(card: &Value) -> impl Iterator<Item = Cow<'_, str>> {
    // A card of an unknown engine gets the rules of every engine that does not name itself.
    let owner = EngineKind::of_card(card).profile().owner;
    let engines = ENGINES.iter().filter(move |engine| engine.owner == owner);
    let listed = card["aliases"].as_array().into_iter().flatten().filter_map(Value::as_str);
    listed.map(Cow::from).chain(engines.filter_map(|engine| (engine.implied_alias)(card)))
}

/// Reads a `/metrics` page. `None` if it has no known engine's series.
pub fn parse_gauges(body: &[u8]) -> Option<EngineGauges> {
    prometheus::gauges(body, ENGINES.iter().filter_map(|engine| engine.gauges.as_ref()))
}

/// Classifies the `error` of a response or an event. Every engine's wording is tried, because the
/// upstream may be another proxy.
pub fn error_cause(error: &[u8]) -> ErrorCause {
    let fields = ErrorFields::read(error);
    let causes = ENGINES.iter().map(|engine| (engine.error_cause)(&fields));
    causes.fold(fields.common_cause(), Ord::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_that_quotes_the_client_is_the_requests() {
        let error = br#"{"message":"Invalid type: EngineCore encountered","code":400}"#;
        assert_eq!(error_cause(error), ErrorCause::Request);
    }

    #[test]
    fn a_page_of_no_known_engine_gives_no_gauges() {
        for page in ["", "<html>", "vllm:num_requests_running NaN", "up 1"] {
            assert!(parse_gauges(page.as_bytes()).is_none(), "{page}");
        }
    }

    #[test]
    fn a_label_is_redundant_only_for_the_engine_that_says_so() {
        let running = |name: &str| {
            let page = format!("{name}{{priority=\"0\"}} 2\n{name}{{priority=\"1\"}} 3\n");
            parse_gauges(page.as_bytes()).unwrap().running
        };
        assert_eq!(running("sglang:num_running_reqs"), Some(3));
        assert_eq!(running("plimsoll_replica_running"), Some(5));
    }

    #[test]
    fn an_unknown_engine_is_polled_on_every_load_route_even_when_idle() {
        let routes = |owner| {
            let routes = EngineKind::from_owner(owner).load_routes().into_iter();
            routes.map(|route| (route.path, route.wakes_engine)).collect::<Vec<_>>()
        };
        let common = ("/load", false);
        assert_eq!(routes("vllm"), [common]);
        assert_eq!(routes("hosted"), []);
        assert_eq!(routes("llamacpp"), [common, ("/slots", true)]);
        assert_eq!(
            routes("library"),
            [common, ("/v1/loads?include=core", false), ("/slots", false)]
        );
    }
}
