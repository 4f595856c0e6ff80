//! Measures the arithmetic and memory speed that a profile compares each step with.

use std::time::Instant;

use scull_compile::backend::Peaks;
use scull_ir::{ReduceKind, Result, error};

use crate::kernels::lookahead::{Lookahead, Span};
use crate::kernels::matrix_unit::{Claim, Offsets, Product, Side, step_values};
use crate::kernels::product::{Destination, Left, Panels, Right, multiply};
use crate::kernels::{Activation, Rows};
use crate::system::memory::Pages;
use crate::task::Machine;

/// More than a core's share of any last-level cache.
const STREAMED_BYTES: usize = 128 << 20;

pub(crate) fn measure(machine: &Machine) -> Result<Peaks> {
    let (kernels, threads) = (machine.kernels, machine.pool.threads());
    let pages = Pages::new(STREAMED_BYTES).ok_or_else(|| error!(Memory, "cannot allocate memory to measure"))?;
    // SAFETY: the pages are this long. Unwritten ones would all be the system's one page of zeros.
    unsafe { pages.start().write_bytes(0x3c, STREAMED_BYTES) };
    let share = STREAMED_BYTES / 4 / threads / 16 * 16;
    let values = |part: usize| pages.start().cast::<f32>().wrapping_add(part * share);
    let fastest = |repeats: usize, work: &(dyn Fn(usize, usize) + Sync)| {
        let time = |_| {
            let start = Instant::now();
            machine.pool.run(threads, work);
            start.elapsed().as_secs_f64()
        };
        (0..repeats).map(time).fold(f64::INFINITY, f64::min)
    };

    let read = fastest(5, &|part, _| {
        // SAFETY: each part reads its own share.
        std::hint::black_box(unsafe { (kernels.reduce_row)(ReduceKind::Sum, values(part), share) });
    });

    let bytes_per_second = (4 * share * threads) as f64 / read;
    if let Some(unit) = machine.matrix_unit {
        const STEPS: usize = 8;
        const REPEATS: usize = 1000;
        let strip = 2 * unit.lanes;
        let multiplied = fastest(30, &|part, _| {
            let (both, mut output) = (values(part), vec![0.0; 8 * strip * strip]);
            let (right, output) =
                (Rows::new(both, 0), Side::wide(Rows::new(output.as_mut_ptr(), 8 * strip), unit.lanes));
            let steps = Vec::from_iter((0..STEPS).map(|step| step * step_values(unit.lanes)));
            let offsets = Offsets { pitch: unit.lanes, tiles: vec![0, unit.lanes.pow(2)], steps };
            let left = offsets.at(both, strip, STEPS);
            let columns = 8 * strip;
            let job = Product {
                left,
                whole_steps: STEPS,
                last_pairs: 0,
                right,
                columns,
                bias: None,
                earlier: None,
                residual: None,
                activation: Activation::Identity,
                curve: None,
                output,
                is_cold: false,
                upcoming: Span::EMPTY,
            };
            // SAFETY: even with the most threads, a share holds a strip.
            unsafe {
                let _claim = Claim::new(unit.hold);
                (0..REPEATS).for_each(|_| (unit.multiply)(&job));
            }
        });
        let flops = 2 * 8 * strip.pow(3) * STEPS * REPEATS * threads;
        return Ok(Peaks { flops_per_second: flops as f64 / multiplied, bytes_per_second });
    }

    // A multiple of every tile's height.
    const ROWS: usize = 96;
    const DEPTH: usize = 128;
    const REPEATS: usize = 250;
    let layout = Panels::new(kernels, DEPTH, kernels.panel_vectors * kernels.lanes);
    let multiplied = fastest(30, &|part, _| {
        let table = [values(part).cast_const(); ROWS];
        let left = Left { table: table.as_ptr(), rows: ROWS, taps: 1, offset: 0 };
        let to = Destination::plain(Rows::new(values(part).wrapping_add(layout.len()), layout.columns));
        let right = Right::new(layout, values(part), 0..1);
        // SAFETY: even with the most threads, a share holds the panel and the output after it.
        (0..REPEATS).for_each(|_| unsafe { multiply(left, &right, &to, &Lookahead::new()) });
    });

    let flops = 2 * ROWS * layout.len() * REPEATS * threads;
    Ok(Peaks { flops_per_second: flops as f64 / multiplied, bytes_per_second })
}
