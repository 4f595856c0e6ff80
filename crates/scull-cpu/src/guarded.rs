//! Runs with every buffer on its own against a page that cannot be touched, so that a stray access is a crash.

use scull_compile::backend::Call;
use scull_compile::schedule::Place;
use scull_ir::{Result, error};

use crate::epilogue::REGISTER_BYTES;
use crate::load::Loaded;
use crate::memory::{Guard, Pages};
use crate::plan::{Location, Phase, Plan};
use crate::task::{Private, Slot};

/// All ones, which is a NaN in every float type, so that reading before writing shows too.
fn poisoned(bytes: usize, guard: Guard) -> Result<Pages> {
    let mut pages = Pages::guarded(bytes, guard).ok_or_else(|| error!(Memory, "cannot allocate {bytes} bytes"))?;
    pages.contents().fill(0xff);
    Ok(pages)
}

/// `run_phase` gets the slots and each thread's memory.
pub(crate) fn run(
    (loaded, plan): (&Loaded, &Plan),
    call: &mut Call<'_>,
    guard: Guard,
    run_phase: impl Fn(&Phase, &[Slot], &[Private]) -> Result<()>,
) -> Result<()> {
    let place = |buffer: usize| loaded.schedule.buffers.get(buffer).map_or(&Place::Arena, |buffer| &buffer.place);
    let (mut buffers, mut slots) = (Vec::new(), Vec::new());
    for (buffer, (&location, &bytes)) in plan.locations.iter().zip(&plan.buffer_bytes).enumerate() {
        let is_held = matches!(location, Location::Arena { .. }) || !matches!(place(buffer), Place::Arena);
        let mut pages = poisoned(if is_held { bytes } else { 0 }, guard)?;
        match place(buffer) {
            Place::Input(index) => pages.contents().copy_from_slice(call.inputs[*index].bytes()),
            Place::Constant(tensor) => pages.contents().copy_from_slice(tensor.bytes()),
            Place::Output(_) | Place::Arena => {}
        }
        slots.push(match location {
            Location::Ring { offset, bytes } => Slot::Ring { offset, bytes },
            _ => Slot::Whole(pages.start()),
        });
        buffers.push(pages);
    }
    for phase in &plan.phases {
        let scratch_bytes = plan.jobs[phase.jobs()].iter().map(|job| job.task.extent().scratch_bytes).max();
        let sizes = [REGISTER_BYTES, phase.ring_bytes(), scratch_bytes.unwrap_or(0)];
        let all_sizes = std::iter::repeat_n(sizes, loaded.machine.pool.threads()).flatten();
        let pages = all_sizes.map(|bytes| poisoned(bytes, guard)).collect::<Result<Vec<_>>>()?;
        let private =
            |own: &[Pages]| Private { registers: own[0].start(), rings: own[1].start(), scratch: own[2].start() };
        run_phase(phase, &slots, &pages.chunks_exact(sizes.len()).map(private).collect::<Vec<_>>())?;
    }
    for (buffer, pages) in buffers.iter_mut().enumerate() {
        if let Place::Output(index) = place(buffer) {
            call.outputs[*index].bytes_mut().copy_from_slice(pages.contents());
        }
    }
    Ok(())
}
