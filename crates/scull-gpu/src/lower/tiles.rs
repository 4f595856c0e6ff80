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

#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub engine: Engine,
    pub rows: i64,
    pub columns: i64,
    pub stages: i64,
}

const fn tile(engine: Engine, rows: i64, columns: i64, stages: i64) -> Tile {
    Tile { engine, rows, columns, stages }
}

/// Tiles for one engine. Those for first sight come in a list for up to 32 columns and a list for more.
struct Menu {
    narrow: &'static [Tile],
    wide: &'static [Tile],
    tuned: &'static [Tile],
}

// Rings stay under half of a multiprocessor's shared memory, so that the next kernel can load its weights meanwhile.
const WARPGROUP: Menu = {
    use Engine::{Bulk, Persistent, Warp, Warpgroup};
    Menu {
        narrow: &[tile(Warpgroup, 64, 32, 8), tile(Warpgroup, 128, 32, 3)],
        wide: &[tile(Warpgroup, 64, 32, 8), tile(Warpgroup, 64, 64, 6), tile(Warpgroup, 128, 128, 3)],
        tuned: &[
            tile(Warp, 32, 32, 12),
            tile(Warpgroup, 64, 16, 10),
            tile(Warpgroup, 64, 64, 3),
            tile(Warpgroup, 128, 64, 4),
            tile(Bulk, 64, 16, 10),
            tile(Bulk, 64, 32, 8),
            tile(Bulk, 64, 48, 7),
            tile(Bulk, 64, 64, 6),
            tile(Bulk, 64, 64, 4),
            tile(Bulk, 64, 96, 5),
            tile(Bulk, 64, 128, 4),
            tile(Bulk, 128, 32, 5),
            tile(Bulk, 128, 64, 4),
            tile(Bulk, 128, 128, 3),
            tile(Bulk, 128, 192, 5),
            tile(Bulk, 128, 256, 4),
            tile(Persistent, 128, 64, 8),
            tile(Persistent, 128, 128, 6),
            tile(Persistent, 64, 256, 4),
            tile(Persistent, 64, 192, 6),
        ],
    }
};

const WARP: Menu = {
    use Engine::Warp;
    Menu {
        narrow: &[tile(Warp, 32, 32, 6), tile(Warp, 128, 32, 3)],
        wide: &[tile(Warp, 32, 32, 6), tile(Warp, 64, 64, 4), tile(Warp, 128, 128, 3)],
        tuned: &[tile(Warp, 64, 32, 4), tile(Warp, 128, 64, 3)],
    }
};

const PLAIN: Menu = {
    use Engine::Plain;
    Menu {
        narrow: &[tile(Plain, 32, 32, 4), tile(Plain, 128, 32, 2)],
        wide: &[tile(Plain, 32, 32, 4), tile(Plain, 128, 64, 2)],
        tuned: &[tile(Plain, 64, 64, 3), tile(Plain, 128, 16, 2), tile(Plain, 128, 128, 2)],
    }
};

/// The tiles worth having for a number of columns, each with whether it serves at first sight.
pub fn tiles(target: &Target, element: Element, columns: &Size) -> Vec<(Tile, bool)> {
    let menu = match element {
        Element::F32 | Element::F64 => PLAIN,
        _ if target.has_warpgroups() => WARPGROUP,
        _ if target.capability >= 80 => WARP,
        _ => PLAIN,
    };
    let columns = columns.fixed().unwrap_or(i64::MAX);
    let eager = if columns <= 32 { menu.narrow } else { menu.wide };
    let tuned = menu.tuned.iter().filter(|tile| tile.columns / 2 < columns.max(16));
    let all = eager.iter().map(|&tile| (tile, true)).chain(tuned.map(|&tile| (tile, false)));
    all.filter(|(tile, _)| tile.ring_bytes(tile.stages).max(tile.sums_bytes(element)) <= target.shared_bytes).collect()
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

/// Estimates a tile's cycles. The constants were fitted on an H100; elsewhere they only have to rank a few tiles.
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
        const LATENCY: f64 = 2500.0;
        const LOADED_BYTES_PER_CYCLE: f64 = 48.0;
        const RESULTS_PER_CYCLE: f64 = 10.0;
        const CLUSTER_LATENCY: f64 = 1200.0;
        let Self { tile, element, .. } = self;
        let (tiles, steps, area) = (scope.get(&self.tiles), scope.get(&self.steps), (tile.rows * tile.columns) as f64);
        let multiply = match tile.engine {
            Engine::Plain => area * (128 / element.bytes()) as f64 / 90.0 + 4.0 * (tile.rows + tile.columns) as f64,
            Engine::Warp => area / 18.0,
            Engine::Warpgroup => (area / 30.0).max(400.0),
            Engine::Bulk | Engine::Persistent => area / 30.0,
        };
        let step = multiply.max(tile.ring_bytes(1) as f64 / LOADED_BYTES_PER_CYCLE);
        let rounds = |blocks: i64, at_once: i64| ((blocks + at_once - 1) / at_once) as f64;
        if tile.engine == Engine::Persistent {
            if 2 * tiles >= target.multiprocessors {
                let each = (0.8 * step * steps as f64).max(area / RESULTS_PER_CYCLE);
                visit(1, 1.5 * LATENCY + rounds(tiles, target.multiprocessors) * each + area / RESULTS_PER_CYCLE);
            }
            return;
        }
        let resident = (target.shared_bytes / scope.get(&self.shared_bytes)).clamp(1, tile.blocks(*element));
        for split in [1, 2, 3, 4, 6, 8] {
            if split > 1
                && !(target.has_clusters() && 2 * split <= steps && tiles * split <= 2 * target.multiprocessors)
            {
                break;
            }
            let each = step * rounds(steps, split) + area / RESULTS_PER_CYCLE;
            let latency = LATENCY + if split > 1 { CLUSTER_LATENCY + 60.0 * split as f64 } else { 0.0 };
            let blocks = tiles * split;
            let waits = rounds(blocks, target.multiprocessors * resident) * latency;
            visit(split, waits + rounds(blocks, target.multiprocessors) * each);
        }
    }
}
