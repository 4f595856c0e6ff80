//! The tile shapes of the product kernels, and a model that ranks them for a shape.

use scull_device::Element;

use crate::plan::Target;
use crate::size::{Scope, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Engine {
    Plain,
    Warp,
    Warpgroup,
    /// Warpgroups fed by the copy engine.
    Bulk,
    /// The same in `gemm_persistent.cu`.
    Persistent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub engine: Engine,
    pub rows: i64,
    pub columns: i64,
    pub stages: i64,
}

const fn tile(engine: Engine, rows: i64, columns: i64, stages: i64) -> Tile {
    Tile { engine, rows, columns, stages }
}

/// The tiles that serve at first sight, for up to 16, up to 32 and more columns, and those that only tuning tries.
struct Menu {
    eager: [&'static [Tile]; 3],
    tuned: &'static [Tile],
}

// Rings stay under half of a multiprocessor's shared memory, so that the next kernel can load its weights meanwhile.
const BULK: Menu = {
    use Engine::{Bulk, Persistent, Warpgroup};
    Menu {
        eager: [
            &[tile(Bulk, 64, 16, 10)],
            &[tile(Bulk, 64, 32, 8), tile(Bulk, 128, 32, 5)],
            &[tile(Bulk, 64, 32, 8), tile(Bulk, 128, 64, 4), tile(Persistent, 128, 128, 6)],
        ],
        tuned: &[
            tile(Bulk, 64, 16, 10),
            tile(Bulk, 64, 48, 7),
            tile(Bulk, 64, 64, 6),
            tile(Bulk, 128, 16, 6),
            tile(Bulk, 128, 48, 5),
            tile(Bulk, 128, 96, 4),
            tile(Bulk, 128, 128, 3),
            tile(Persistent, 128, 64, 8),
            tile(Persistent, 64, 192, 6),
            tile(Persistent, 64, 256, 4),
            tile(Warpgroup, 64, 32, 8),
            tile(Warpgroup, 64, 64, 6),
            tile(Warpgroup, 128, 32, 3),
            tile(Warpgroup, 128, 64, 4),
        ],
    }
};

const WARPGROUP: Menu = {
    use Engine::Warpgroup;
    Menu {
        eager: [
            &[tile(Warpgroup, 64, 16, 10)],
            &[tile(Warpgroup, 64, 32, 8), tile(Warpgroup, 128, 32, 3)],
            &[tile(Warpgroup, 64, 32, 8), tile(Warpgroup, 64, 64, 6), tile(Warpgroup, 128, 64, 4)],
        ],
        tuned: &[tile(Warpgroup, 64, 16, 10), tile(Warpgroup, 128, 128, 3)],
    }
};

const WARP: Menu = {
    use Engine::Warp;
    const NARROW: &[Tile] = &[tile(Warp, 32, 32, 6), tile(Warp, 128, 32, 3)];
    Menu {
        eager: [NARROW, NARROW, &[tile(Warp, 32, 32, 6), tile(Warp, 64, 64, 4), tile(Warp, 128, 128, 3)]],
        tuned: &[tile(Warp, 64, 32, 4), tile(Warp, 128, 64, 3)],
    }
};

const PLAIN: Menu = {
    use Engine::Plain;
    Menu {
        eager: [
            &[tile(Plain, 32, 32, 4), tile(Plain, 128, 16, 2)],
            &[tile(Plain, 32, 32, 4), tile(Plain, 128, 32, 2)],
            &[tile(Plain, 32, 32, 4), tile(Plain, 128, 64, 2)],
        ],
        tuned: &[tile(Plain, 64, 64, 3), tile(Plain, 128, 128, 2)],
    }
};

/// The tiles worth having for a number of columns, each with whether it serves at first sight. `reachable` says
/// whether the copy engine could load the operands.
pub fn tiles(target: &Target, element: Element, columns: &Size, reachable: bool) -> Vec<(Tile, bool)> {
    let menu = match element {
        Element::F32 | Element::F64 => PLAIN,
        _ if target.has_warpgroups() && reachable => BULK,
        _ if target.has_warpgroups() => WARPGROUP,
        _ if target.has_tensor_cores() => WARP,
        _ => PLAIN,
    };
    let columns = columns.fixed().unwrap_or(i64::MAX);
    let eager = menu.eager[usize::from(columns > 16) + usize::from(columns > 32)];
    let tuned = menu.tuned.iter().filter(|tile| !eager.contains(tile));
    let all = eager.iter().map(|&tile| (tile, true)).chain(tuned.map(|&tile| (tile, false)));
    let fits = |tile: &Tile| tile.ring_bytes(tile.stages).max(tile.sums_bytes(element)) <= target.shared_bytes;
    all.filter(|(tile, _)| fits(tile) && tile.columns / 2 < columns.max(17)).collect()
}

impl Tile {
    pub fn name(&self) -> String {
        format!("{}-{}x{}x{}", format!("{:?}", self.engine).to_lowercase(), self.rows, self.columns, self.stages)
    }

    pub fn is_bulk(&self) -> bool {
        self.engine >= Engine::Bulk
    }

    /// Without the warp that feeds a `Bulk` tile.
    pub fn threads(&self) -> i64 {
        match self.engine {
            Engine::Persistent => 384,
            Engine::Warpgroup | Engine::Bulk => 2 * self.rows,
            Engine::Plain | Engine::Warp if self.rows * self.columns > 64 * 64 => 256,
            Engine::Plain if self.rows >= 64 => 256,
            Engine::Plain | Engine::Warp => 128,
        }
    }

    /// How many blocks the registers of a multiprocessor should hold.
    pub fn blocks(&self, element: Element) -> i64 {
        let sums = self.rows * self.columns / self.threads() * if element == Element::F64 { 2 } else { 1 };
        match self.engine {
            Engine::Plain if sums > 32 => 1,
            _ if sums > 64 => 1,
            Engine::Bulk if self.rows == 64 => 3,
            _ => 512 / self.threads(),
        }
    }

    pub fn ring_bytes(&self, slots: i64) -> i64 {
        slots * (self.rows + self.columns) * 128
    }

    /// The room for the finished tile, which reuses the ring's.
    pub fn sums_bytes(&self, element: Element) -> i64 {
        self.rows * (self.columns + 8) * element.bytes().max(4) as i64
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
        let load = tile.ring_bytes(1) as f64 / LOADED_BYTES_PER_CYCLE;
        let step = match tile.engine {
            Engine::Plain => area * (128 / element.bytes()) as f64 / 90.0 + 4.0 * (tile.rows + tile.columns) as f64,
            Engine::Warp => (area / 16.0).max(1.3 * load).max(335.0),
            Engine::Warpgroup => (area / 26.0).max(1.3 * load).max(335.0),
            Engine::Bulk | Engine::Persistent => (area / 26.0).max(load).max(190.0),
        };
        let rounds = |blocks: i64, at_once: i64| ((blocks + at_once - 1) / at_once) as f64;
        if tile.engine == Engine::Persistent {
            if 2 * tiles >= target.multiprocessors {
                // One group's epilogue hides behind the other's product, or the other way round.
                let epilogue = area / 3.9;
                visit(1, 1260.0 + rounds(tiles, target.multiprocessors) * epilogue.max(step * steps as f64) + epilogue);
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
