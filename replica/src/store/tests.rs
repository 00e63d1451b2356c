//! The store's bounds.

use super::*;

const TEXT_BYTES: usize = 10_000;

fn key(number: usize) -> ResponseKey {
    ResponseKey { owner: 1, id: number.to_string() }
}

fn add(store: &ResponseStore, number: usize, previous: Option<usize>, bytes: usize) -> bool {
    let previous = previous.map(|number| store.get(&key(number)).unwrap().turn);
    let (id, kind) = (number.to_string(), ItemKind::Message(Role::User));
    let input = vec![Item { id, kind, text: "a".repeat(bytes) }];
    store.insert(key(number), Bytes::new(), previous, input, Vec::new())
}

fn held(store: &ResponseStore, count: usize) -> Vec<usize> {
    (0..count).filter(|&number| store.get(&key(number)).is_some()).collect()
}

#[test]
fn the_least_recently_used_response_goes_first() {
    let store = ResponseStore::new(TEXT_BYTES * 7 / 2);
    for number in 0..6 {
        assert!(add(&store, number, None, TEXT_BYTES));
        assert!(store.get(&key(0)).is_some() && store.used_bytes() <= store.capacity);
    }
    assert_eq!(held(&store, 6), [0, 4, 5]);
    assert!(store.get(&ResponseKey { owner: 2, ..key(0) }).is_none());
}

#[test]
fn a_conversation_that_cannot_fit_evicts_nothing() {
    let store = ResponseStore::new(TEXT_BYTES * 5 / 2);
    assert!(add(&store, 0, None, TEXT_BYTES) && add(&store, 1, Some(0), TEXT_BYTES));
    assert!(!add(&store, 2, Some(1), TEXT_BYTES));
    assert_eq!(held(&store, 3), [0, 1]);
}

#[test]
fn turns_count_once_and_for_as_long_as_a_later_one_needs_them() {
    let turns = MAX_RESPONSES + 1;
    let store = ResponseStore::new(turns * 1000);
    assert!((0..turns).all(|number| add(&store, number, number.checked_sub(1), 100)));
    assert!(!store.remove(&key(0)));
    assert!((1..turns - 1).all(|number| store.remove(&key(number))));
    let last = key(turns - 1);
    assert_eq!(store.get(&last).unwrap().turn.conversation().len(), turns);
    assert!(store.used_bytes() > turns * 100);
    assert!(store.remove(&last));
    assert_eq!(store.used_bytes(), 0);
}
