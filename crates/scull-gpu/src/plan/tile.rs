//! A tile of the product kernels: its threads, its shared memory, and a model that ranks it for a shape.

use scull_device::Element;

use super::{Scope, SharedMemory, Size, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Engine {
    Plain,
    Warp,
    Warpgroup,
    /// Warpgroups fed by TMA.
    Tma,
    /// The same in `gemm_persistent.cu`.
    Persistent,
    /// That with its columns shuffled, so that sums go from the registers straight to the epilogue.
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub engine: Engine,
    pub rows: i64,
    pub columns: i64,
    pub stages: i64,
    /// Whether it multiplies f32 as three products of f16 parts.
    pub f16x3: bool,
    /// Whether two blocks take tiles one above the other, and each loads half of their weights for both.
    pub is_paired: bool,
}

impl Tile {
    /// As tuning files have it.
    pub fn name(&self) -> String {
        let engine = match self.engine {
            Engine::Plain => "plain",
            Engine::Warp => "warp",
            Engine::Warpgroup => "warpgroup",
            Engine::Tma => "bulk",
            Engine::Persistent => "persistent",
            Engine::Direct => "direct",
        };
        let form = if self.f16x3 {
            "_f16x3"
        } else if self.is_paired {
            "_paired"
        } else {
            ""
        };
        format!("{engine}{form}-{}x{}x{}", self.rows, self.columns, self.stages)
    }

    /// The blocks that work together.
    pub fn sharers(&self) -> i64 {
        1 + i64::from(self.is_paired)
    }

    pub fn uses_tma(&self) -> bool {
        self.engine >= Engine::Tma
    }

    /// Without the warp that feeds a `Tma` tile.
    pub fn threads(&self) -> i64 {
        match self.engine {
            Engine::Persistent | Engine::Direct => 384,
            Engine::Warpgroup | Engine::Tma => 2 * self.rows,
            Engine::Warp if self.f16x3 => 2 * self.rows,
            Engine::Plain | Engine::Warp if self.rows * self.columns > 64 * 64 => 256,
            Engine::Plain if self.rows >= 64 => 256,
            Engine::Plain | Engine::Warp => 128,
        }
    }

    /// How many blocks the registers of a multiprocessor should hold.
    pub fn blocks(&self, element: Element) -> i64 {
        let sums = self.rows * self.columns / self.threads() * if element == Element::F64 { 2 } else { 1 };
        match self.engine {
            _ if self.f16x3 && self.rows > 64 => 1,
            Engine::Tma if self.f16x3 && sums > 16 => 2,
            _ if self.f16x3 => 3,
            Engine::Plain if sums > 32 => 1,
            _ if sums > 64 => 1,
            Engine::Tma if self.rows == 64 => 3,
            _ => 512 / self.threads(),
        }
    }

    /// A slot of the ring holds 128 bytes of each row of `a`, and then of `b`.
    fn slot_bytes(&self) -> i64 {
        (self.rows + self.columns) * 128
    }

    /// With a ring of which only `slots` may be used.
    pub fn shared_memory(&self, element: Element, slots: &Size) -> SharedMemory {
        let mut memory = SharedMemory::default();
        memory.region("Ring", self.slot_bytes(), slots);
        if self.engine >= Engine::Persistent {
            // Each of eight warps passes its sums through a patch of 16 x 64, and each of two groups waits for its turn.
            memory
                .region("Patches", 16 * 64 * 4, if self.engine == Engine::Direct { 0 } else { 8 })
                .region("Turns", 8, 2);
        } else {
            // The spare columns keep the rows out of each other's banks.
            memory.overlay("Sums", (self.columns + 8) * element.bytes().max(4) as i64, self.rows);
        }
        if self.uses_tma() {
            memory.region("Barriers", 16, self.stages);
        }
        memory
    }
}

/// Estimates a tile's cycles. The constants for warpgroups were fitted to 150 problems timed on Hopper, where the
/// first in rank was on average 3% slower than the best. For the other engines they only have to rank a few tiles.
pub struct ProductCost {
    pub tile: Tile,
    pub tiles: Size,
    pub steps: Size,
    pub shared_bytes: Size,
    pub element: Element,
}

impl ProductCost {
    /// Visits each split of the sum that makes sense, with its cycles.
    pub fn estimate(&self, scope: Scope, target: &Target, mut visit: impl FnMut(i64, f64)) {
        const LATENCY: f64 = 1850.0;
        const LOADED_BYTES_PER_CYCLE: f64 = 56.0;
        let Self { tile, element, .. } = self;
        let (tiles, steps, area) = (scope.get(&self.tiles), scope.get(&self.steps), (tile.rows * tile.columns) as f64);
        let load = tile.slot_bytes() as f64 / LOADED_BYTES_PER_CYCLE;
        // The warps that take `a` apart are about as busy as the tensor cores.
        let apart = (tile.rows * (240 + tile.columns)) as f64 / 128.0;
        let step = match tile.engine {
            Engine::Warp if tile.f16x3 => (area / 9.0).max(1.3 * load).max(450.0),
            Engine::Warpgroup if tile.f16x3 => (area / 16.0 + apart).max(1.3 * load).max(450.0),
            _ if tile.f16x3 => (area / 19.0).max(apart).max(load).max(300.0),
            Engine::Plain => area * (128 / element.bytes()) as f64 / 90.0 + 4.0 * (tile.rows + tile.columns) as f64,
            Engine::Warp => (area / 16.0).max(1.3 * load).max(335.0),
            Engine::Warpgroup => (area / 26.0).max(1.3 * load).max(335.0),
            Engine::Tma | Engine::Persistent | Engine::Direct => (area / 26.0).max(load).max(190.0),
        };
        let rounds = |blocks: i64, at_once: i64| ((blocks + at_once - 1) / at_once) as f64;
        if tile.engine >= Engine::Persistent {
            if 2 * tiles >= target.multiprocessors {
                // One group's epilogue hides behind the other's product, or the other way round.
                let epilogue = area / if tile.engine == Engine::Direct { 4.5 } else { 3.9 };
                let product = step * steps as f64;
                let each = if tile.f16x3 { product + epilogue / 2.0 } else { product.max(epilogue) };
                visit(tile.sharers(), 1260.0 + rounds(tiles, target.multiprocessors) * each + epilogue);
            }
            return;
        }
        let resident = (target.shared_bytes / scope.get(&self.shared_bytes)).clamp(1, tile.blocks(*element));
        for split in [1, 2, 3, 4, 6, 8] {
            let blocks = tiles * split;
            if split > 1 && !(target.has_clusters() && 2 * split <= steps && blocks <= 2 * target.multiprocessors) {
                break;
            }
            // A cluster lies within one group of multiprocessors, which leaves some of them over.
            let usable = if split > 2 { target.multiprocessors * 4 / 5 } else { target.multiprocessors }.max(1);
            let each = step * rounds(steps, split) + area / 5.8 + 70.0;
            let latency = LATENCY + if split > 1 { 830.0 + 150.0 * split as f64 } else { 0.0 };
            visit(split, rounds(blocks, usable * resident) * latency + rounds(blocks, usable) * each);
        }
    }
}
