//! Measures the device with the backend's own steps: one large product and one large copy.

use scull_compile::backend::{Backend, Call, Peaks, Work};
use scull_compile::schedule::{Action, Buffer, BufferId, Place, Schedule, Step, View};
use scull_ir::{Chain, Dim, Op, Result, Sizes};

pub fn measure(backend: &dyn Backend) -> Result<Peaks> {
    let (dtype, mut schedule) = (backend.offer().narrow, Schedule::default());
    let mut square = |side: i64| {
        let (buffer, length) = (BufferId(schedule.buffers.len()), Dim::Fixed(side));
        schedule.buffers.push(Buffer { dtype, elements: Dim::Fixed(side * side), place: Place::Arena });
        let (shape, strides) = (vec![length; 2], vec![length, Dim::ONE]);
        View { buffer, dtype, offset: Dim::ZERO, shape, strides, row_stride: Some(length), dense: true }
    };
    let steps = [
        (Action::Op(Op::MatMul), vec![square(4096), square(4096)], square(4096)),
        (Action::Copy, vec![square(8192)], square(8192)),
    ];
    for (action, inputs, output) in steps {
        let (epilogue, operands, origin) = (Chain::default(), Vec::new(), "measuring peaks".into());
        schedule.steps.push(Step {
            action,
            inputs,
            epilogue,
            operands,
            output,
            may_round: true,
            may_narrow: true,
            origin,
        });
    }
    let call = Call { sizes: &Sizes::default(), key: &[], inputs: &[], outputs: &mut [], tune: false };
    let executable = backend.load(vec![schedule])?;
    let times = executable.runner(0, &executable.workspace()?)?.profile(call, 5)?;
    let best = |amount: fn(&Work) -> f64| {
        times.iter().map(|step| amount(&step.work) / step.time.as_secs_f64()).fold(0.0, f64::max)
    };
    Ok(Peaks { flops_per_second: best(|work| work.flops), bytes_per_second: best(|work| work.bytes) })
}
