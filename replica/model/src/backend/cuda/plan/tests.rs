use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[test]
fn any_step_fits_the_capacity_and_keeps_every_split() {
    let blocks = vec![0; 131_072 / BLOCK_TOKENS];
    let tokens = [0; 512];
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..300 {
        let window = [100, 4096, usize::MAX][random.random_range(0..3)];
        let (group, slots) = (random.random_range(1..=16), random.random_range(0..300));
        let mut plan = Plan::new(group, window, random.random_range(1..200), slots);
        let longest = 1 << random.random_range(1..17);
        let step: Vec<_> = (0..1 << random.random_range(0..=6))
            .map(|_| SequenceInput {
                input: InputTokens::Tokens(
                    &tokens[..[1, 1, random.random_range(1..=512)][random.random_range(0..3)]],
                ),
                position: random.random_range(0..longest),
                blocks: &blocks,
                sampling: None,
                prompt_logprobs: None,
            })
            .collect();
        plan.for_decoder(&step);

        let length = step.iter().map(SequenceInput::end).max().unwrap();
        let capacity = plan.capacity(plan.tokens, step.len(), length);
        assert!(plan.lists().iter().zip(capacity).all(|(list, room)| list.len() <= room));
        let last_parts = plan.splits.iter().filter(|split| split.part + 1 == split.parts);
        let decodes = step.iter().filter(|sequence| sequence.new_tokens() == 1);
        assert_eq!(last_parts.count(), decodes.count());

        let parts = plan.tiles.iter().filter(|tile| tile.parts > 1);
        let mut taken: Vec<_> = parts.map(|tile| tile.first_slot + tile.part).collect();
        taken.sort_unstable();
        let merged =
            plan.merges.iter().flat_map(|tile| (tile.first_slot..).take(tile.parts as usize));
        assert_eq!(taken, merged.collect::<Vec<_>>());
        assert!(taken.len() <= slots && taken.iter().copied().eq(0..taken.len() as u32));
    }
}

#[test]
fn tiles_are_split_only_to_fill_the_card() {
    let (blocks, tokens) = ([0; 2048], [0; 8192]);
    // Llama 3 8B on an H100.
    let tiles = |cached: usize, new: usize, window: usize| {
        let mut plan = Plan::new(4, window, 99, 33);
        plan.for_decoder(&[SequenceInput {
            input: InputTokens::Tokens(&tokens[..new]),
            position: cached,
            blocks: &blocks,
            sampling: None,
            prompt_logprobs: None,
        }]);
        (plan.tiles.len(), plan.merges.len())
    };
    assert_eq!(tiles(16_000, 20, usize::MAX), (33, 1));
    assert_eq!(tiles(16_000, 200, usize::MAX), (28, 7));
    assert_eq!(tiles(16_000, 20, 1024), (4, 1));
    assert_eq!(tiles(16_000, 8192, usize::MAX), (256, 0));
    assert_eq!(tiles(0, 500, usize::MAX), (16, 0));
}
