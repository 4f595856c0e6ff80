//! The tiles that the product kernels come in.

use scull_device::Element;

use crate::plan::{Engine, Size, Target, Tile};

const fn tile(engine: Engine, rows: i64, columns: i64, stages: i64) -> Tile {
    Tile { engine, rows, columns, stages, f16x3: false, is_paired: false }
}

const fn f16x3(engine: Engine, rows: i64, columns: i64, stages: i64) -> Tile {
    Tile { f16x3: true, ..tile(engine, rows, columns, stages) }
}

const fn paired(engine: Engine, rows: i64, columns: i64, stages: i64) -> Tile {
    Tile { is_paired: true, ..tile(engine, rows, columns, stages) }
}

/// The tiles that serve at first sight, for up to 16, up to 32 and more columns, and those that only tuning tries.
struct Menu {
    eager: [&'static [Tile]; 3],
    tuned: &'static [Tile],
}

// Rings stay under half of a multiprocessor's shared memory, so that the next kernel can load its weights meanwhile.
const TMA: Menu = {
    use Engine::{Direct, Persistent, Tma, Warpgroup};
    Menu {
        eager: [
            &[tile(Tma, 64, 16, 10)],
            &[tile(Tma, 64, 32, 8), tile(Tma, 128, 32, 5)],
            &[tile(Tma, 64, 32, 8), tile(Tma, 128, 64, 4), tile(Persistent, 128, 128, 6)],
        ],
        tuned: &[
            tile(Tma, 64, 16, 10),
            tile(Tma, 64, 48, 7),
            tile(Tma, 64, 96, 5),
            tile(Tma, 64, 64, 6),
            tile(Tma, 128, 16, 6),
            tile(Tma, 128, 48, 5),
            tile(Tma, 128, 96, 4),
            tile(Tma, 128, 128, 3),
            tile(Tma, 128, 192, 5),
            tile(Persistent, 128, 64, 8),
            tile(Persistent, 64, 192, 6),
            tile(Persistent, 64, 256, 4),
            tile(Direct, 128, 64, 9),
            tile(Direct, 128, 128, 7),
            tile(Direct, 64, 192, 7),
            tile(Direct, 64, 256, 5),
            paired(Persistent, 128, 128, 6),
            paired(Direct, 128, 128, 7),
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

// Turing has 64 KiB of shared memory and no asynchronous copies, so its rings are short and other blocks hide its loads.
const TURING: Menu = {
    use Engine::Warp;
    const NARROW: &[Tile] = &[tile(Warp, 32, 32, 2), tile(Warp, 128, 32, 2)];
    Menu {
        eager: [NARROW, NARROW, &[tile(Warp, 32, 32, 2), tile(Warp, 64, 64, 2)]],
        tuned: &[tile(Warp, 64, 32, 2), tile(Warp, 128, 64, 2)],
    }
};

const TMA_F16X3: Menu = {
    use Engine::{Persistent, Tma, Warpgroup};
    Menu {
        eager: [
            &[f16x3(Tma, 64, 16, 7)],
            &[f16x3(Tma, 64, 32, 6)],
            &[f16x3(Tma, 64, 32, 6), f16x3(Tma, 64, 64, 6), f16x3(Persistent, 128, 128, 6)],
        ],
        tuned: &[
            f16x3(Tma, 64, 16, 7),
            f16x3(Tma, 64, 48, 7),
            f16x3(Tma, 128, 64, 4),
            f16x3(Persistent, 128, 64, 8),
            f16x3(Warpgroup, 64, 64, 4),
        ],
    }
};

const WARPGROUP_F16X3: Menu = {
    use Engine::Warpgroup;
    const NARROW: &[Tile] = &[f16x3(Warpgroup, 64, 32, 5)];
    Menu {
        eager: [&[f16x3(Warpgroup, 64, 16, 6)], NARROW, &[f16x3(Warpgroup, 64, 32, 5), f16x3(Warpgroup, 64, 64, 4)]],
        tuned: &[f16x3(Warpgroup, 128, 128, 4)],
    }
};

const WARP_F16X3: Menu = {
    use Engine::Warp;
    const NARROW: &[Tile] = &[f16x3(Warp, 64, 32, 4)];
    Menu {
        eager: [NARROW, NARROW, &[f16x3(Warp, 64, 32, 4), f16x3(Warp, 64, 64, 3)]],
        tuned: &[f16x3(Warp, 128, 128, 3)],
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
/// whether TMA could load the operands.
pub fn tiles(target: &Target, element: Element, columns: &Size, reachable: bool) -> Vec<(Tile, bool)> {
    let menu = match element {
        Element::F32 | Element::F64 => PLAIN,
        Element::Byte if target.has_warpgroups() && !target.mixes_signs => WARP,
        _ if target.has_warpgroups() && reachable => TMA,
        _ if target.has_warpgroups() => WARPGROUP,
        _ if target.has_tensor_cores() => WARP,
        _ if target.has_tensor_cores_for(element) => TURING,
        _ => PLAIN,
    };
    choose(&menu, target, element, columns)
}

/// As `tiles`, for f32 on tensor cores.
pub fn f16x3_tiles(target: &Target, columns: &Size, reachable: bool) -> Vec<(Tile, bool)> {
    let menu = match (target.has_warpgroups(), reachable) {
        (true, true) => TMA_F16X3,
        (true, false) => WARPGROUP_F16X3,
        (false, _) => WARP_F16X3,
    };
    choose(&menu, target, Element::F32, columns)
}

fn choose(menu: &Menu, target: &Target, element: Element, columns: &Size) -> Vec<(Tile, bool)> {
    let columns = columns.fixed().unwrap_or(i64::MAX);
    let eager = menu.eager[usize::from(columns > 16) + usize::from(columns > 32)];
    let tuned = menu.tuned.iter().filter(|tile| !eager.contains(tile));
    let all = eager.iter().map(|&tile| (tile, true)).chain(tuned.map(|&tile| (tile, false)));
    let fits =
        |tile: &Tile| tile.shared_memory(element, &tile.stages.into()).bytes().fixed() <= Some(target.shared_bytes);
    all.filter(|(tile, _)| fits(tile) && tile.columns / 2 < columns.max(17)).collect()
}
