//! Packs buffers with known lifetimes into one block of memory.

use std::cmp::Reverse;

use scull_ir::{Result, error};

/// A buffer that is in use from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

#[derive(Clone, Debug, Default)]
pub struct ArenaPlan {
    /// The byte offset of each block. Empty blocks get 0.
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

/// Places the largest blocks first, each in the tightest gap among the blocks that live at the same time. Blocks that
/// share a step never overlap.
pub fn plan_arena(blocks: &[Block], alignment: usize) -> Result<ArenaPlan> {
    let mut order: Vec<usize> = (0..blocks.len()).filter(|&index| blocks[index].bytes > 0).collect();
    order.sort_by_key(|&index| Reverse(blocks[index].bytes));
    let steps = order.iter().map(|&index| blocks[index].last + 1).max().unwrap_or(0);
    let mut placed_at: Vec<Vec<(usize, usize)>> = vec![Vec::new(); steps];
    let mut plan = ArenaPlan { offsets: vec![0; blocks.len()], bytes: 0 };
    let mut taken = Vec::new();
    for index in order {
        let Block { bytes, first, last } = blocks[index];
        taken.clear();
        taken.extend(placed_at[first..=last].iter().flatten().copied());
        taken.sort_unstable();
        let (mut cursor, mut tightest) = (0, None);
        for &(start, end) in &taken {
            let gap = start.saturating_sub(cursor);
            if gap >= bytes && tightest.is_none_or(|(best, _)| gap < best) {
                tightest = Some((gap, cursor));
            }
            cursor = cursor.max(end);
        }
        let offset = tightest.map_or(cursor, |(_, offset)| offset);
        let end = offset.checked_add(bytes).and_then(|end| end.checked_next_multiple_of(alignment));
        let end = end.filter(|&end| isize::try_from(end).is_ok());
        let end = end.ok_or_else(|| error!(Memory, "the input shapes need more memory than can be addressed"))?;
        placed_at[first..=last].iter_mut().for_each(|ranges| ranges.push((offset, end)));
        plan.offsets[index] = offset;
        plan.bytes = plan.bytes.max(end);
    }
    Ok(plan)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_needs_only_its_two_largest_neighbours() {
        let blocks: Vec<_> =
            [64, 256, 128, 192].iter().enumerate().map(|(i, &bytes)| Block { bytes, first: i, last: i + 1 }).collect();
        assert_eq!(plan_arena(&blocks, 64).unwrap().bytes, 384);
    }

    #[test]
    fn live_blocks_never_overlap() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let block = |_| {
                let first = random.usize(..20);
                Block { bytes: random.usize(..1000), first, last: first + random.usize(..6) }
            };
            let blocks: Vec<Block> = (0..30).map(block).collect();
            let ArenaPlan { offsets, bytes } = plan_arena(&blocks, 64).unwrap();
            for (i, a) in blocks.iter().enumerate() {
                assert!(offsets[i] % 64 == 0 && offsets[i] + a.bytes <= bytes);
                for (j, b) in blocks[..i].iter().enumerate() {
                    let apart = offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i];
                    assert!(apart || a.last < b.first || b.last < a.first, "seed {seed}: blocks {i} and {j}");
                }
            }
        }
    }

    #[test]
    fn an_unaddressable_total_is_an_error() {
        let block = Block { bytes: isize::MAX as usize / 2 + 1, first: 0, last: 0 };
        assert!(plan_arena(&[block; 3], 64).is_err());
    }
}
