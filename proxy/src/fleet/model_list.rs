//! One upstream's model list, and the names that its engine takes for those models.

use std::{borrow::Cow, collections::HashSet};

use serde::Deserialize;
use serde_json::Value;

use crate::engine::{EngineKind, aliases};

/// An upstream's response to `GET /v1/models`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ModelList {
    /// The list's entries. Each has a string `id`. Empty when the list cannot be read.
    pub cards: Vec<Value>,
    pub engine: EngineKind,
}

impl ModelList {
    pub fn parse(body: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct List {
            data: Vec<Value>,
        }
        // Together's API gives the bare array.
        let bare = |_| serde_json::from_slice(body).unwrap_or_default();
        let mut cards = serde_json::from_slice(body).map_or_else(bare, |list: List| list.data);
        cards.retain(|card| card["id"].is_string());
        let engines = cards.iter().filter_map(|card| card["owned_by"].as_str());
        // The engine is unknown unless all cards agree, since the upstream may be a proxy in front
        // of several.
        let agree = |a, b| if a == b { a } else { EngineKind::UNKNOWN };
        let engine = engines.map(EngineKind::from_owner).reduce(agree);
        Self { engine: engine.unwrap_or_default(), cards }
    }

    pub fn is_empty(&self) -> bool {
        self.cards.is_empty()
    }

    pub fn has(&self, model: &str) -> bool {
        self.card(model).is_some()
    }

    pub fn card(&self, name: &str) -> Option<&Value> {
        let by_alias = || self.cards.iter().find(|card| aliases(card).any(|alias| alias == name));
        self.cards.iter().find(|card| card["id"] == name).or_else(by_alias)
    }

    /// Every name and alias once, or `None` if the list is empty.
    pub fn names(&self) -> Option<Vec<String>> {
        let ids = self.cards.iter().filter_map(|card| card["id"].as_str()).map(Cow::from);
        let mut seen = HashSet::new();
        let names = ids.chain(self.cards.iter().flat_map(aliases));
        let names = names.filter(|name| seen.insert(name.clone())).map(Cow::into_owned);
        Some(names.collect()).filter(|_| !self.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_gives_its_names_and_its_engine() {
        let body = br#"{"data":[{"id":"a","aliases":["a","b"],"owned_by":"llamacpp"},{"id":3}]}"#;
        let model_list = ModelList::parse(body);
        assert_eq!(model_list.names().unwrap(), ["a", "b"]);
        assert_eq!(model_list.engine, EngineKind::from_owner("llamacpp"));

        let mixed = br#"{"data":[{"id":"a","owned_by":"vllm"},{"id":"b","owned_by":"sglang"}]}"#;
        assert_eq!(ModelList::parse(mixed).engine, EngineKind::UNKNOWN);
        for unreadable in ["", "<html>", "{}", r#"{"data":[]}"#, r#"{"data":[7]}"#] {
            assert_eq!(ModelList::parse(unreadable.as_bytes()).names(), None);
        }
    }

    #[test]
    fn ollamas_latest_tag_and_sglangs_base_are_optional() {
        let ollama = br#"{"data":[{"id":"llama3.2:1b","owned_by":"library"},
            {"id":"llama3.2:latest","owned_by":"library"}]}"#;
        let names = ModelList::parse(ollama).names().unwrap();
        assert_eq!(names, ["llama3.2:1b", "llama3.2:latest", "llama3.2"]);

        let adapted = r#"{"data":[{"id":"m:latest","owned_by":"sglang","parent":null},
            {"id":"sql","owned_by":"sglang","parent":"m:latest"}]}"#;
        let names = |list: &str| ModelList::parse(list.as_bytes()).names().unwrap();
        assert_eq!(names(adapted), ["m:latest", "sql", "m:latest:sql"]);
        assert_eq!(names(&adapted.replace("sglang", "vllm")), ["m:latest", "sql"]);
    }
}
