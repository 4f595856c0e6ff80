//! Packs buffers with known lifetimes into one block of memory.

use std::cmp::Reverse;

use scull_ir::{Result, error};

/// A plan is good enough when it exceeds the largest live set by no more than this part of it.
const SLACK: usize = 25;
/// Bounds on the search for a better order: in attempts, and in blocks placed over all of them.
const MOST_ATTEMPTS: usize = 16;
const MOST_PLACEMENTS: usize = 100_000;
/// In steps. With longer lives, a search is quicker than walking through each.
const LONGEST_MEAN_LIFE: usize = 256;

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
    /// The most bytes in use at one step, with each block rounded up to the alignment. No plan needs less.
    pub live_bytes: usize,
}

/// How tightly an arena is packed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packing {
    pub arena_bytes: usize,
    pub live_bytes: usize,
}

impl ArenaPlan {
    pub fn packing(&self) -> Packing {
        Packing { arena_bytes: self.bytes, live_bytes: self.live_bytes }
    }
}

/// Places the largest blocks first, each in the tightest gap among the blocks that live at the same time. While that
/// wastes space, it tries again with the blocks that stuck out placed first. Blocks that share a step never overlap.
pub fn plan_arena(blocks: &[Block], alignment: usize) -> Result<ArenaPlan> {
    let too_large = || error!(Memory, "the input shapes need more memory than can be addressed");
    let round = |block: &Block| Some(Block { bytes: block.bytes.checked_next_multiple_of(alignment)?, ..*block });
    let blocks: Vec<Block> = blocks.iter().map(round).collect::<Option<_>>().ok_or_else(too_large)?;
    // No offset exceeds this sum, so nothing below overflows.
    let total = blocks.iter().try_fold(0usize, |total, block| total.checked_add(block.bytes));
    total.filter(|&total| isize::try_from(total).is_ok()).ok_or_else(too_large)?;

    let mut order: Vec<usize> = (0..blocks.len()).filter(|&index| blocks[index].bytes > 0).collect();
    order.sort_by_key(|&index| Reverse(blocks[index].bytes));
    let steps = order.iter().map(|&index| blocks[index].last + 1).max().unwrap_or(0);
    let live_bytes = live_bytes(order.iter().map(|&index| blocks[index]), steps);
    let target = live_bytes + live_bytes / SLACK;
    let mut best = ArenaPlan { offsets: Vec::new(), bytes: usize::MAX, live_bytes };
    let mut occupancy = Occupancy::new(steps);
    for _ in 0..(MOST_PLACEMENTS / order.len().max(1)).clamp(1, MOST_ATTEMPTS) {
        let (mut offsets, mut bytes) = (vec![0; blocks.len()], 0);
        occupancy.clear();
        for &index in &order {
            offsets[index] = occupancy.find(blocks[index]);
            occupancy.take(blocks[index], offsets[index]);
            bytes = bytes.max(offsets[index] + blocks[index].bytes);
        }
        if bytes <= target {
            return Ok(ArenaPlan { offsets, bytes, live_bytes });
        }
        order.sort_by_key(|&index| offsets[index] + blocks[index].bytes <= target);
        if bytes < best.bytes {
            best = ArenaPlan { offsets, bytes, live_bytes };
        }
    }
    Ok(best)
}

/// Plans blocks that come again and again with other sizes, most times without a search.
#[derive(Default)]
pub struct Replanner {
    /// The blocks from the lowest to the highest in the latest plan that was searched for.
    order: Vec<usize>,
}

impl Replanner {
    /// Lets the blocks settle on each other in their former order. That will do if it is tight, or needs at most `room`.
    pub fn plan(&mut self, blocks: &[Block], alignment: usize, room: usize) -> Result<ArenaPlan> {
        let will_do = |plan: &ArenaPlan| plan.bytes <= room.max(plan.live_bytes + plan.live_bytes / SLACK);
        if let Some(plan) = self.settle(blocks, alignment).filter(will_do) {
            return Ok(plan);
        }
        let plan = plan_arena(blocks, alignment)?;
        self.order = (0..blocks.len()).collect();
        self.order.sort_by_key(|&index| plan.offsets[index]);
        Ok(plan)
    }

    fn settle(&self, blocks: &[Block], alignment: usize) -> Option<ArenaPlan> {
        let steps = blocks.iter().map(|block| block.last + 1).max()?;
        let lives: usize = blocks.iter().map(|block| block.last + 1 - block.first).sum();
        if self.order.len() != blocks.len() || lives > LONGEST_MEAN_LIFE * blocks.len() {
            return None;
        }
        // By step: the end of the highest block, and the sum of all.
        let (mut offsets, mut levels) = (vec![0; blocks.len()], vec![[0usize; 2]; steps]);
        for &index in self.order.iter().filter(|&&index| blocks[index].bytes > 0) {
            let Block { bytes, first, last } = blocks[index];
            let (bytes, life) = (bytes.checked_next_multiple_of(alignment)?, &mut levels[first..=last]);
            offsets[index] = life.iter().map(|level| level[0]).max()?;
            let end = offsets[index].checked_add(bytes).filter(|&end| isize::try_from(end).is_ok())?;
            life.iter_mut().for_each(|level| *level = [end, level[1] + bytes]);
        }
        let [bytes, live_bytes] = levels.into_iter().reduce(|a, b| [a[0].max(b[0]), a[1].max(b[1])])?;
        Some(ArenaPlan { offsets, bytes, live_bytes })
    }
}

/// The most bytes that `blocks`, which end before `steps`, use at one step.
pub(crate) fn live_bytes(blocks: impl Iterator<Item = Block>, steps: usize) -> usize {
    let mut changes = vec![0isize; steps + 1];
    for Block { bytes, first, last } in blocks {
        changes[first] += bytes as isize;
        changes[last + 1] -= bytes as isize;
    }
    changes.into_iter().fold((0, 0), |(live, most), change| (live + change, most.max(live + change))).1 as usize
}

/// Sorted byte ranges, no two of which touch.
#[derive(Clone, Default)]
struct Ranges(Vec<(usize, usize)>);

impl Ranges {
    /// Gives whether any of the range was new.
    fn add(&mut self, (start, end): (usize, usize)) -> bool {
        let from = self.0.partition_point(|range| range.1 < start);
        let to = from + self.0[from..].partition_point(|range| range.0 <= end);
        if from == to {
            self.0.insert(from, (start, end));
            return true;
        }
        let (before, merged) = (self.0[from], (start.min(self.0[from].0), end.max(self.0[to - 1].1)));
        self.0[from] = merged;
        self.0.drain(from + 1..to);
        merged != before
    }
}

/// Which bytes are taken when: a binary tree over the steps, so that a long life costs little more than a short one.
/// Node 1 is the root, and node `n` has the children `2n` and `2n + 1`.
pub(crate) struct Occupancy {
    leaves: usize,
    /// By node: the blocks that live through all its steps, but not through all of its parent's.
    throughout: Vec<Ranges>,
    /// By node: the blocks that live at any of its steps, save some that an ancestor has in `throughout`.
    sometime: Vec<Ranges>,
    gathered: Vec<(usize, usize)>,
}

impl Occupancy {
    pub fn new(steps: usize) -> Self {
        let leaves = steps.next_power_of_two();
        let nodes = vec![Ranges::default(); 2 * leaves];
        Self { leaves, throughout: nodes.clone(), sometime: nodes, gathered: Vec::new() }
    }

    fn clear(&mut self) {
        self.throughout.iter_mut().chain(&mut self.sometime).for_each(|ranges| ranges.0.clear());
    }

    /// Visits the fewest nodes that make up a block's life.
    fn cover(leaves: usize, block: Block, mut visit: impl FnMut(usize)) {
        let (mut start, mut end) = (leaves + block.first, leaves + block.last + 1);
        while start < end {
            if start % 2 == 1 {
                visit(start);
            }
            if end % 2 == 1 {
                visit(end - 1);
            }
            (start, end) = (start.div_ceil(2), end / 2);
        }
    }

    /// The offset of the tightest gap that holds the block all its life, or else the first one above all others.
    pub fn find(&mut self, block: Block) -> usize {
        self.gathered.clear();
        Self::cover(self.leaves, block, |node| self.gathered.extend(&self.sometime[node].0));
        let (mut left, mut right) = (self.leaves + block.first, self.leaves + block.last);
        while left > 1 {
            (left, right) = (left / 2, right / 2);
            self.gathered.extend(&self.throughout[left].0);
            if right != left {
                self.gathered.extend(&self.throughout[right].0);
            }
        }
        self.gathered.sort_unstable();
        let (mut cursor, mut tightest) = (0, None);
        for &(start, end) in &self.gathered {
            let gap = start.saturating_sub(cursor);
            if gap >= block.bytes && tightest.is_none_or(|(best, _)| gap < best) {
                tightest = Some((gap, cursor));
            }
            cursor = cursor.max(end);
        }
        tightest.map_or(cursor, |(_, offset)| offset)
    }

    pub fn take(&mut self, block: Block, offset: usize) {
        let (range, leaves) = ((offset, offset + block.bytes), self.leaves);
        Self::cover(leaves, block, |mut node| {
            // A leaf is nobody's ancestor.
            if node < leaves {
                self.throughout[node].add(range);
            }
            // A node's ranges include its children's, so the climb can end where the range is known.
            while node > 0 && self.sometime[node].add(range) {
                node /= 2;
            }
        });
    }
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
                Block { bytes: random.usize(..1000), first, last: first + random.usize(..2 + seed as usize % 16) }
            };
            let blocks: Vec<Block> = (0..30).map(block).collect();
            let mut replanner = Replanner::default();
            assert_apart(&blocks, &replanner.plan(&blocks, 64, 0).unwrap());
            for room in [0, 8000, usize::MAX] {
                let resized: Vec<_> =
                    blocks.iter().map(|&block| Block { bytes: random.usize(..9) * 99, ..block }).collect();
                let (plan, searched) = (replanner.plan(&resized, 64, room).unwrap(), plan_arena(&resized, 64).unwrap());
                assert_apart(&resized, &plan);
                assert_eq!(plan.live_bytes, searched.live_bytes);
                assert!(plan.bytes <= room.max(searched.bytes).max(plan.live_bytes + plan.live_bytes / SLACK));
            }
        }
    }

    fn assert_apart(blocks: &[Block], ArenaPlan { offsets, bytes, .. }: &ArenaPlan) {
        for (i, a) in blocks.iter().enumerate() {
            assert!(offsets[i] % 64 == 0 && offsets[i] + a.bytes <= *bytes);
            for (j, b) in blocks[..i].iter().enumerate() {
                let apart = offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i];
                assert!(apart || a.last < b.first || b.last < a.first, "{a:?} and {b:?}");
            }
        }
    }

    #[test]
    fn an_unaddressable_total_is_an_error() {
        let block = Block { bytes: isize::MAX as usize / 2 + 1, first: 0, last: 0 };
        assert!(plan_arena(&[block; 3], 64).is_err());
    }

    #[test]
    fn blocks_that_stick_out_are_placed_first_next_time() {
        // Largest first, the two blocks of 192 both lie at 0, and the short-lived ones between them stack above.
        let blocks = [(192, 0, 0), (128, 0, 1), (128, 1, 2), (192, 2, 2)];
        let plan = plan_arena(&blocks.map(|(bytes, first, last)| Block { bytes, first, last }), 64).unwrap();
        assert_eq!(plan.packing(), Packing { arena_bytes: 320, live_bytes: 320 });
    }

    /// An unrolled recurrence: every step's result waits for a concat at the end. Pairwise work would never finish.
    #[test]
    fn a_hundred_thousand_blocks_with_long_lives_are_packed() {
        let steps = 50_000;
        let kept = (0..steps).map(|first| Block { bytes: 64 * (1 + first % 3), first, last: steps });
        let passing = (0..steps).map(|first| Block { bytes: 64 * (1 + first % 7), first, last: first + 1 });
        let plan = plan_arena(&kept.chain(passing).collect::<Vec<_>>(), 64).unwrap();
        assert!(plan.bytes <= plan.live_bytes + plan.live_bytes / 10, "{:?}", plan.packing());
    }
}
