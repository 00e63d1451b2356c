//! Stored responses, in memory and apart by owner. When the store is full, the least recently used
//! response goes first.

mod item;
#[cfg(test)]
mod tests;
mod turn;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

pub use item::{Item, ItemKind, Role, ToolKind, ToolName};
use turn::Charge;
pub use turn::Turn;

const MAX_RESPONSES: usize = 100_000;
/// About what a response takes in the two maps, with its id.
const INDEX_BYTES: usize = 384;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ResponseKey {
    /// The [identity](crate::inference::Caller::identity) of the caller.
    pub owner: u64,
    pub id: String,
}

#[derive(Clone)]
pub struct StoredResponse {
    /// The response as its client got it.
    pub json: Bytes,
    pub turn: Arc<Turn>,
}

pub struct ResponseStore {
    capacity: usize,
    used: Arc<AtomicUsize>,
    index: Mutex<StoreIndex>,
}

#[derive(Default)]
struct StoreIndex {
    entries: HashMap<ResponseKey, StoreEntry>,
    by_last_use: BTreeMap<u64, ResponseKey>,
    uses: u64,
}

struct StoreEntry {
    response: StoredResponse,
    last_use: u64,
    _charge: Charge,
}

impl ResponseStore {
    /// `capacity` is in bytes.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: Arc::default(), index: Mutex::default() }
    }

    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Stores a response, unless it could not fit with its conversation even in an empty store.
    /// Returns whether it did.
    pub fn insert(
        &self,
        key: ResponseKey,
        json: Bytes,
        previous: Option<Arc<Turn>>,
        input: Vec<Item>,
        output: Vec<Item>,
    ) -> bool {
        let turn = Arc::new(Turn::new(previous, input, output, &self.used));
        let bytes = INDEX_BYTES + json.len();
        if bytes + turn.conversation_bytes() > self.capacity {
            return false;
        }
        let (response, _charge) = (StoredResponse { json, turn }, Charge::new(&self.used, bytes));
        let mut index = self.index.lock();
        index.remove(&key);
        while (self.used_bytes() > self.capacity || index.entries.len() >= MAX_RESPONSES)
            && let Some((_, oldest)) = index.by_last_use.pop_first()
        {
            index.entries.remove(&oldest);
        }
        index.push(key, StoreEntry { response, last_use: 0, _charge });
        true
    }

    /// It counts as a use of the response.
    pub fn get(&self, key: &ResponseKey) -> Option<StoredResponse> {
        let mut index = self.index.lock();
        let entry = index.remove(key)?;
        let response = entry.response.clone();
        index.push(key.clone(), entry);
        Some(response)
    }

    /// Returns whether there was such a response. Later turns keep its items.
    pub fn remove(&self, key: &ResponseKey) -> bool {
        self.index.lock().remove(key).is_some()
    }
}

impl StoreIndex {
    fn remove(&mut self, key: &ResponseKey) -> Option<StoreEntry> {
        let entry = self.entries.remove(key)?;
        self.by_last_use.remove(&entry.last_use);
        Some(entry)
    }

    /// Adds `entry` as the most recently used.
    fn push(&mut self, key: ResponseKey, entry: StoreEntry) {
        self.uses += 1;
        self.by_last_use.insert(self.uses, key.clone());
        self.entries.insert(key, StoreEntry { last_use: self.uses, ..entry });
    }
}
