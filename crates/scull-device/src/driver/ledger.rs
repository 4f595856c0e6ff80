//! The pool's bookkeeping: which chunks it has from the driver, and which parts of them are free. It calls nothing.
//!
//! A shared chunk is split by best fit. Any other serves one request at a time, so that a small, long-lived buffer
//! cannot keep a large chunk from being given back.

use std::collections::{BTreeMap, BTreeSet};

/// The unit of sizes and addresses.
pub const SMALLEST_BLOCK: usize = 256;
/// The driver hands out multiples of this anyway.
pub const PAGE: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub address: u64,
    pub bytes: usize,
}

impl Block {
    fn end(self) -> u64 {
        self.address + self.bytes as u64
    }

    /// Whether handing all of it to a request wastes little enough.
    pub fn suits(self, bytes: usize) -> bool {
        self.bytes >= bytes && self.bytes / 2 <= bytes
    }
}

#[derive(Default)]
pub struct Ledger {
    /// By address: the size, and whether the chunk is shared.
    chunks: BTreeMap<u64, (usize, bool)>,
    /// Free blocks by address. Two that touch lie in different chunks.
    free: BTreeMap<u64, usize>,
    /// The same blocks by size, those of other chunks first and those of shared ones second.
    by_size: [BTreeSet<(usize, u64)>; 2],
}

impl Ledger {
    /// Adds a chunk, all of it free.
    pub fn add(&mut self, chunk: Block, shared: bool) {
        self.chunks.insert(chunk.address, (chunk.bytes, shared));
        self.list(chunk, shared);
    }

    /// A block of at least `bytes`, a multiple of [`SMALLEST_BLOCK`].
    pub fn take(&mut self, bytes: usize) -> Option<Block> {
        let smallest = |shared: bool| {
            self.by_size[usize::from(shared)]
                .range((bytes, 0)..)
                .next()
                .map(|&(bytes, address)| Block { address, bytes })
        };
        if let Some(whole) = smallest(false).filter(|chunk| chunk.suits(bytes)) {
            self.unlist(whole, false);
            return Some(whole);
        }
        let found = smallest(true)?;
        self.unlist(found, true);
        let taken = Block { bytes, ..found };
        if found.bytes > bytes {
            self.list(Block { address: taken.end(), bytes: found.bytes - bytes }, true);
        }
        Some(taken)
    }

    /// Frees a block from [`Ledger::take`].
    pub fn give(&mut self, mut block: Block) {
        let (&start, &(bytes, shared)) =
            self.chunks.range(..=block.address).next_back().expect("a block lies in a chunk");
        let before = self.free.range(start..block.address).next_back();
        let before = before.map(|(&address, &bytes)| Block { address, bytes });
        if let Some(before) = before.filter(|before| before.end() == block.address) {
            self.unlist(before, shared);
            block = Block { bytes: before.bytes + block.bytes, ..before };
        }
        if let Some(&bytes) = self.free.get(&block.end()).filter(|_| block.end() < start + bytes as u64) {
            self.unlist(Block { address: block.end(), bytes }, shared);
            block.bytes += bytes;
        }
        self.list(block, shared);
    }

    /// The chunks that are wholly free, each with whether it is shared.
    pub fn idle_chunks(&self) -> impl Iterator<Item = (Block, bool)> {
        let idle = self.chunks.iter().filter(|&(address, (bytes, _))| self.free.get(address) == Some(bytes));
        idle.map(|(&address, &(bytes, shared))| (Block { address, bytes }, shared))
    }

    /// Forgets one of [`Ledger::idle_chunks`].
    pub fn remove(&mut self, chunk: Block) {
        if let Some((_, shared)) = self.chunks.remove(&chunk.address) {
            self.unlist(chunk, shared);
        }
    }

    pub fn free_bytes(&self) -> usize {
        self.free.values().sum()
    }

    fn list(&mut self, block: Block, shared: bool) {
        self.free.insert(block.address, block.bytes);
        self.by_size[usize::from(shared)].insert((block.bytes, block.address));
    }

    fn unlist(&mut self, block: Block, shared: bool) {
        self.free.remove(&block.address);
        self.by_size[usize::from(shared)].remove(&(block.bytes, block.address));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_or_span_chunks_and_all_merge_back() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut ledger, mut chunks, mut live) = (Ledger::default(), Vec::<Block>::new(), Vec::<Block>::new());
            for _ in 0..300 {
                if !live.is_empty() && rng.bool() {
                    ledger.give(live.swap_remove(rng.usize(..live.len())));
                    continue;
                }
                let bytes = SMALLEST_BLOCK * rng.usize(1..40);
                let block = ledger.take(bytes).unwrap_or_else(|| {
                    // Chunks touch, which tempts a merge across them.
                    let (address, shared) = (chunks.last().map_or(4096, |last| last.end()), rng.bool());
                    chunks.push(Block { address, bytes: if shared { 64 * SMALLEST_BLOCK } else { bytes } });
                    ledger.add(chunks[chunks.len() - 1], shared);
                    ledger.take(bytes).unwrap()
                });
                assert!(block.suits(bytes));
                assert!(chunks.iter().any(|chunk| chunk.address <= block.address && block.end() <= chunk.end()));
                assert!(live.iter().all(|other| other.end() <= block.address || block.end() <= other.address));
                live.push(block);
                let total = |blocks: &[Block]| blocks.iter().map(|block| block.bytes).sum::<usize>();
                assert_eq!(ledger.free_bytes(), total(&chunks) - total(&live));
            }
            live.into_iter().for_each(|block| ledger.give(block));
            assert_eq!(Vec::from_iter(ledger.idle_chunks().map(|(chunk, _)| chunk)), chunks);
            chunks.into_iter().for_each(|chunk| ledger.remove(chunk));
            assert_eq!((ledger.free_bytes(), ledger.take(SMALLEST_BLOCK)), (0, None));
        }
    }
}
