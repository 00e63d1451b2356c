//! Merges the upstreams' model lists into the one that clients see.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use plimsoll_routing::ANY_MODEL;
use serde_json::{Value, json};

use crate::config::{PublicModel, PublicModels};
use crate::{engine::EngineKind, fleet::upstream::Upstream};

/// The most models that an error message names.
const MAX_NAMED: usize = 20;
/// The fields of a model's card that may hold another model's name.
pub const RELATIVES: [&str; 3] = ["parent", "root", "aliases"];

/// Each model once, in order of name, with the card of the first upstream that serves it.
pub fn list_json(upstreams: &[Arc<Upstream>], public: &PublicModels) -> Option<Bytes> {
    let lists: Vec<_> = upstreams.iter().map(|upstream| upstream.model_list.load_full()).collect();
    let mut merged = BTreeMap::new();
    for (upstream, list) in upstreams.iter().zip(&lists) {
        let listed = list.cards.iter().filter_map(|card| Some((card["id"].as_str()?, card)));
        let configured = upstream.configured_models();
        for (id, card) in listed {
            if configured.is_none_or(|names| names.iter().any(|name| name == id)) {
                merged.entry(id).or_insert_with(|| card.clone());
            }
        }
        for id in configured.into_iter().flatten().filter(|id| *id != ANY_MODEL) {
            merged.entry(id).or_insert_with(|| minimal_card(id));
        }
    }
    merged.extend(public.iter().map(|it| (&*it.name.text, public_card(upstreams, public, it))));
    let cards: Vec<_> = merged.into_values().collect();
    (!cards.is_empty()).then(|| json!({"object": "list", "data": cards}).to_string().into())
}

pub fn card_json(upstreams: &[Arc<Upstream>], public: &PublicModels, id: &str) -> Option<Bytes> {
    let of_public = public.get(id).map(|model| public_card(upstreams, public, model));
    Some(of_public.or_else(|| card(upstreams, id))?.to_string().into())
}

fn card(upstreams: &[Arc<Upstream>], id: &str) -> Option<Value> {
    let upstream = upstreams.iter().find(|upstream| upstream.lists(id))?;
    let mut card = upstream.model_list.load().card(id).cloned().unwrap_or_else(|| minimal_card(id));
    card["id"] = id.into();
    Some(card)
}

/// A `[[model]]` is listed whatever is down. Its card is that of its side with the least context,
/// since a client cannot know which side it will get.
fn public_card(upstreams: &[Arc<Upstream>], public: &PublicModels, model: &PublicModel) -> Value {
    let cards = public.targets(model).into_iter().filter_map(|it| card(upstreams, &it.text));
    let least = cards.min_by_key(|card| card["max_model_len"].as_u64().unwrap_or(u64::MAX));
    let Some(Value::Object(mut card)) = least else { return minimal_card(&model.name.text) };
    card.retain(|field, _| !RELATIVES.contains(&field.as_str()) && field != "display_name");
    card.insert("id".into(), (*model.name.text).into());
    card.into()
}

/// The card of a configured name that the upstream does not list.
fn minimal_card(id: &str) -> Value {
    json!({"id": id, "object": "model", "created": 0, "owned_by": "unknown"})
}

/// Some of the models that the candidates list, or `None` if one model is on all their lists.
pub fn ambiguous_models(
    upstreams: &[Arc<Upstream>],
    is_candidate: impl Fn(EngineKind) -> bool,
) -> Option<Vec<String>> {
    let candidates = upstreams.iter().filter(|upstream| is_candidate(upstream.engine()));
    let mut lists: Vec<_> = candidates.filter_map(|upstream| upstream.models()).collect();
    lists.retain_mut(|list| {
        list.retain(|name| name != ANY_MODEL);
        !list.is_empty()
    });
    let is_common = |model| lists.iter().all(|list| list.contains(model));
    if lists.first()?.iter().any(is_common) {
        return None;
    }
    let names: BTreeSet<_> = lists.into_iter().flatten().collect();
    Some(names.into_iter().take(MAX_NAMED).collect())
}
