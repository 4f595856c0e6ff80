//! Runs with every buffer on its own against a page that cannot be touched, so that a stray access is a crash.

use scull_compile::backend::Call;
use scull_compile::schedule::Place;
use scull_ir::Result;

use crate::plan::Loaded;
use crate::plan::{Location, Phase, Plan};
use crate::system::memory::Guard;
use crate::task::{Fenced, Slot, poisoned};

/// `run_phase` gets the slots and each thread's memory.
pub(crate) fn run(
    (loaded, plan): (&Loaded, &Plan),
    call: &mut Call<'_>,
    guard: Guard,
    run_phase: impl Fn(&Phase, &[Slot], &[Fenced]) -> Result<()>,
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
    let slots: Vec<Slot> = plan.homes.iter().map(|&home| slots[home]).collect();
    for phase in &plan.phases {
        let fenced = (0..loaded.machine.pool.threads()).map(|_| Fenced::new(guard));
        run_phase(phase, &slots, &fenced.collect::<Vec<_>>())?;
    }
    for (buffer, pages) in buffers.iter_mut().enumerate() {
        if let Place::Output(index) = place(buffer) {
            call.outputs[*index].bytes_mut().copy_from_slice(pages.contents());
        }
    }
    Ok(())
}
