//! Puts a request's conversation together, from its `input` and from the stored responses it names.
//!
//! A replica that resumes a stream does not have those responses. So whatever was read from the
//! store is carried to it, and it then stores the whole conversation as one turn.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use plimsoll_protocol::{ApiError, stored};
use plimsoll_settings::ByteSize;
use serde::{Deserialize, Serialize};

use super::WORDING;
use super::input::{self, InputItem};
use crate::dialect::context::DecodeContext;
use crate::dialect::fields::BodyFields;
use crate::inference::{MAX_MESSAGES, abbreviate};
use crate::store::{Item, ResponseKey, ResponseStore, Turn};

/// A short reference can stand for a long item, so the limit on a body does not bound them.
const MAX_REFERENCED_BYTES: usize = 32 << 20;

pub struct Conversation {
    pub previous: Option<Arc<Turn>>,
    /// The items that follow `previous`.
    pub input: Vec<Item>,
}

/// What a request takes from the store.
#[derive(Serialize, Deserialize)]
struct CarriedItems<T> {
    history: Vec<T>,
    referenced: Vec<T>,
}

impl Conversation {
    pub fn gather(
        store: &ResponseStore,
        fields: &BodyFields,
        response_id: &str,
        context: &mut DecodeContext,
    ) -> Result<Self, ApiError> {
        let input = input::decode(fields, response_id)?;
        let previous_id = fields.get::<String>("previous_response_id")?;
        let references = Vec::from_iter(input.iter().filter_map(|item| match item {
            InputItem::Given(_) => None,
            InputItem::Reference(id) => Some(id.as_str()),
        }));
        if previous_id.is_none() && references.is_empty() {
            return Self::new(None, Vec::new(), input, Vec::new());
        }
        if let Some(carried) = context.carried() {
            let items: CarriedItems<Item> =
                serde_json::from_slice(carried).map_err(|_| stored::not_found())?;
            return Self::new(None, items.history, input, items.referenced);
        }
        let owner = context.caller.identity;
        let turn = |id: &str| Some(store.get(&ResponseKey { owner, id: id.to_owned() })?.turn);
        let previous = previous_id.map(|id| turn(&id).ok_or_else(stored::not_found)).transpose()?;
        let referenced = look_up(&references, turn)?;
        let conversation = Self::new(previous.clone(), Vec::new(), input, referenced.clone())?;
        context.carry(move || {
            let history = previous.as_deref().map(Turn::conversation).unwrap_or_default();
            let items = CarriedItems { history, referenced: referenced.iter().collect() };
            serde_json::to_vec(&items).expect("items have only string keys")
        });
        Ok(conversation)
    }

    /// Appends `input` to `items`, with the next of `referenced` for each of its references.
    fn new(
        previous: Option<Arc<Turn>>,
        mut items: Vec<Item>,
        input: Vec<InputItem>,
        referenced: Vec<Item>,
    ) -> Result<Self, ApiError> {
        let mut referenced = referenced.into_iter();
        for item in input {
            items.push(match item {
                InputItem::Given(item) => item,
                InputItem::Reference(id) => referenced.next().ok_or_else(|| no_such_item(&id))?,
            });
        }
        let (conversation, field) = (Self { previous, input: items }, WORDING.input);
        let problem = match conversation.items().count() {
            0 => format!("`{field}` is required, and may not be empty."),
            1..=MAX_MESSAGES => return Ok(conversation),
            count => {
                format!("The conversation has {count} items, and the limit is {MAX_MESSAGES}.")
            }
        };
        Err(ApiError::invalid(field, problem))
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.previous.iter().flat_map(|turn| turn.conversation()).chain(&self.input)
    }
}

/// Finds each item in the output of the response that its id names, or else in the conversation
/// that led to the last. That one has the items of responses whose replica has since gone.
fn look_up(ids: &[&str], turn: impl Fn(&str) -> Option<Arc<Turn>>) -> Result<Vec<Item>, ApiError> {
    let responses = ids.iter().filter_map(|id| stored::response_of_item(id));
    let last = responses.clone().next_back().and_then(&turn);
    let turns = Vec::from_iter(BTreeSet::from_iter(responses).into_iter().filter_map(&turn));
    let outputs = turns.iter().flat_map(|turn| &turn.output);
    let known = last.iter().flat_map(|turn| turn.conversation()).chain(outputs);
    let known: HashMap<_, _> = known.map(|item| (item.id.as_str(), item)).collect();
    let mut bytes = 0;
    let items = ids.iter().map(|id| {
        let item = *known.get(id).ok_or_else(|| no_such_item(id))?;
        bytes += item.bytes();
        if bytes > MAX_REFERENCED_BYTES {
            let (field, limit) = (WORDING.input, ByteSize(MAX_REFERENCED_BYTES));
            return Err(ApiError::invalid(field, format!("`{field}` refers to over {limit}.")));
        }
        Ok(item.clone())
    });
    items.collect()
}

fn no_such_item(id: &str) -> ApiError {
    let message = format!(
        "There is no item `{id}`. A stored item is lost when its replica stops or needs the room. \
         To go on, send the item itself."
    );
    ApiError::new(404, abbreviate(message)).with_param(WORDING.input).with_code("item_not_found")
}
