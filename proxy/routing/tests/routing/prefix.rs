//! Fingerprints, and the prefix index against a plain cache of blocks.

use std::collections::HashMap;

use plimsoll_routing::Fingerprint;
use plimsoll_routing::prefix::{PrefixBlock, PrefixIndex, PrefixMatch};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn text(seed: usize, bytes: usize) -> String {
    (seed * 1_000_000..)
        .flat_map(|number| format!("{number} ").into_bytes())
        .take(bytes)
        .map(char::from)
        .collect()
}

fn fingerprint(json: &str) -> Fingerprint {
    Fingerprint::new(0, &[b"\"model\"", json.as_bytes()])
}

fn found(index: &PrefixIndex, prompt: &Fingerprint) -> PrefixMatch {
    let mut matches = [PrefixMatch::default()];
    index.look_up(prompt, &mut matches);
    matches[0]
}

/// How much of `later` an upstream has once it was sent `earlier`.
fn shared(earlier: &Fingerprint, later: &Fingerprint) -> u32 {
    let mut index = PrefixIndex::default();
    index.acquire(0, earlier);
    found(&index, later).cached
}

#[test]
fn a_follow_up_matches_its_whole_conversation() {
    let turns = format!(
        r#"{{"role":"system","content":"{}"}},{{"role":"user","content":"{}"}}"#,
        text(1, 30_000),
        text(2, 700)
    );
    let first = fingerprint(&format!("[{turns}]"));
    let second = fingerprint(&format!(
        r#"[{turns},{{"role":"assistant","content":"Yes."}},{{"role":"user","content":"Why?"}}]"#
    ));
    assert_eq!(shared(&first, &second), first.length());
}

#[test]
fn a_prefix_inside_one_string_is_found_to_within_a_sixteenth() {
    for bytes in [5_000, 100_000, 3_000_000] {
        let prompt = |tail| fingerprint(&format!("\"{}{}\"", text(1, bytes), text(tail, 9_000)));
        let shared = shared(&prompt(20), &prompt(30)) as usize;
        assert!(
            (bytes * 16 / 17..=bytes + "modeluser".len()).contains(&shared),
            "{shared} of {bytes}"
        );
    }
}

#[test]
fn how_a_message_is_written_makes_no_difference() {
    let content = format!(r#"a \"quote\", a ] and a backslash {}\\"#, text(1, 2000));
    let plain = fingerprint(&format!(r#"[{{"role":"user","content":"{content}"}}]"#));
    for json in [
        format!(
            "[\n  {{ \"content\" : \"{content}\",\r\n\t\"role\": \"user\", \"name\": null }}\n]"
        ),
        format!(
            r#"[{{"role":"user","content":[{{"type":"text","text":"{content}","cache_control":{{"type":"ephemeral"}}}}]}}]"#
        ),
    ] {
        assert_eq!(fingerprint(&json), plain, "{json}");
    }
}

#[test]
fn a_different_key_model_salt_tool_role_or_image_shares_nothing() {
    let make = |key, [model, salt, tool, role, image]: [&str; 5]| {
        let tools = format!(r#"[{{"type":"function","function":{{"name":"{tool}"}}}}]"#);
        let messages = format!(
            r#"[{{"content":[{{"image_url":{{"url":"{image}"}}}},{{"text":"{}"}}],"role":"{role}"}}]"#,
            text(1, 9000)
        );
        Fingerprint::new(
            key,
            &[model.as_bytes(), salt.as_bytes(), tools.as_bytes(), messages.as_bytes()],
        )
    };
    let fields = ["\"m\"", "\"s\"", "t", "user", "i"];
    let base = make(0, fields);
    assert_eq!(shared(&base, &make(0, fields)), base.length());
    assert_eq!(shared(&base, &make(1, fields)), 0);
    for changed in 0..fields.len() {
        let mut other = fields;
        other[changed] = if changed < 2 { "\"other\"" } else { "other" };
        assert!(shared(&base, &make(0, other)) < 64, "{other:?}");
    }
}

#[test]
fn an_image_is_not_weighed_by_its_encoding() {
    let json = format!(
        r#"[{{"role":"user","content":[{{"type":"image_url","image_url":{{"url":"data:image/png;base64,{}"}}}}]}}]"#,
        "A".repeat(2 << 20)
    );
    assert!(fingerprint(&json).length() < 5000);
}

#[test]
fn token_ids_share_prefixes_too() {
    let ids = |last| fingerprint(&format!("[{}{last}]", "1234,".repeat(1000)));
    assert!(shared(&ids(1), &ids(2)) > 4700);
}

#[test]
fn deep_nesting_and_a_million_messages_take_bounded_stack_and_blocks() {
    assert!(fingerprint(&format!("[{}", r#"{"content":["#.repeat(100_000))).length() > 0);
    assert!(
        format!("{:?}", fingerprint(&format!("[{}]", r#""a","#.repeat(1_000_000))))
            .matches("hash")
            .count()
            < 2000
    );
}

#[test]
fn the_index_levels_off_under_distinct_prompts() {
    let mut index = PrefixIndex::default();
    for hash in 0..200_000 {
        let prompt = Fingerprint::from_blocks(vec![PrefixBlock { hash, end: 1 }]);
        index.acquire(0, &prompt);
        index.release(0, &prompt, 0, 0.0);
        index.trim(0, u64::MAX, 1000);
    }
    assert_eq!(index.nodes(), 1000);
}

/// One block for each digit, one unit long.
fn path(digits: &[u64]) -> Vec<PrefixBlock> {
    let chain = |block: &mut PrefixBlock, digit| {
        *block = PrefixBlock { hash: block.hash * 4 + digit + 1, end: block.end + 1 };
        Some(*block)
    };
    digits.iter().copied().scan(PrefixBlock { hash: 0, end: 0 }, chain).collect()
}

/// An engine's cache, block by block: users, the time of last use, and whether it was ever computed.
type ReferenceCache = HashMap<PrefixBlock, (u32, usize, bool)>;

fn evict(cache: &mut ReferenceCache, capacity: usize) {
    while cache.len() > capacity {
        let idle = cache.iter().filter(|(_, (users, ..))| *users == 0);
        let Some((&victim, _)) =
            idle.min_by_key(|(block, (_, used, _))| (*used, u32::MAX - block.end))
        else {
            return;
        };
        cache.remove(&victim);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_index_agrees_with_a_plain_cache_of_blocks(steps in prop::collection::vec((0..2usize, prop::collection::vec(0..2u64, 1..7), 0..5usize, prop::bool::weighted(0.7)), 1..150)) {
        let (mut index, mut caches, mut live) = (PrefixIndex::default(), [ReferenceCache::new(), ReferenceCache::new()], Vec::new());
        for (time, (upstream, digits, pick, ran)) in steps.into_iter().enumerate() {
            let blocks = path(&digits);
            let prompt = Fingerprint::from_blocks(blocks.clone());
            let mut matches = [PrefixMatch::default(); 2];
            index.look_up(&prompt, &mut matches);
            for (cache, found) in caches.iter().zip(matches) {
                let users: Vec<_> = blocks.iter().map_while(|block| Some(cache.get(block)?.0)).collect();
                prop_assert_eq!(found, PrefixMatch { cached: users.len() as u32, in_use: users.iter().filter(|&&users| users > 0).count() as u32 });
            }
            prop_assert_eq!(index.acquire(upstream, &prompt).0, matches[upstream]);
            blocks.iter().for_each(|&block| caches[upstream].entry(block).or_default().0 += 1);
            index.trim(upstream, 14, usize::MAX);
            evict(&mut caches[upstream], 14);
            prop_assert_eq!(index.in_use(upstream), caches[upstream].values().filter(|(users, ..)| *users > 0).count() as u64);
            live.push((upstream, blocks));
            if pick < live.len() {
                let (upstream, blocks) = live.remove(pick);
                blocks.iter().for_each(|block| caches[upstream].get_mut(block).into_iter().for_each(|entry| *entry = (entry.0 - 1, time, entry.2 || ran)));
                caches[upstream].retain(|_, (users, _, computed)| *users > 0 || *computed);
                let prompt = Fingerprint::from_blocks(blocks);
                if ran { index.release(upstream, &prompt, 0, 0.0) } else { index.withdraw(upstream, &prompt, 0.0) }
            }
        }
        live.into_iter().for_each(|(upstream, blocks)| index.release(upstream, &Fingerprint::from_blocks(blocks), 3, 0.0));
        (0..2).for_each(|upstream| index.trim(upstream, 0, 0));
        prop_assert_eq!(index.nodes(), 0);
    }

    #[test]
    fn a_string_ends_at_its_first_unescaped_quote(text in r#"(\\"|\\\\|[a\]]{1,40}){0,30}"#) {
        prop_assert_eq!(fingerprint(&format!(r#"["{text}",    "{:99}"]"#, "")).length() as usize, 5 + text.len() + 99);
    }

    #[test]
    fn no_input_makes_fingerprinting_panic_or_hang(json in r#"([\[\]{}",:\\ a1n]|"content"|"role"){0,40}"#) {
        prop_assert!(fingerprint(&json).length() as usize <= json.len() + "modeluser".len());
    }
}
