//! Brings a run's outputs to where its caller wants them.

use std::ops::Range;

use scull_ir::{DType, Port, Result, Tensor, bail, ensure};

use crate::backend::Remote;

/// The caller's own tensors for some of a run's outputs.
pub struct Targets<'a> {
    /// By output, or empty.
    slots: Vec<Slot>,
    ports: &'a [Port],
    remote: Option<&'a dyn Remote>,
}

enum Slot {
    Unbound,
    /// A step may write to it.
    Direct(Tensor),
    /// It gets a copy once all else is computed, since it overlaps an input or a kernel cannot reach it.
    Copied(Tensor),
    Written,
}

impl<'a> Targets<'a> {
    pub fn new(
        targets: Vec<Option<Tensor>>,
        ports: &'a [Port],
        inputs: &[&Tensor],
        remote: Option<&'a dyn Remote>,
    ) -> Result<Self> {
        let on_device = |tensor: &Tensor| tensor.device_memory().is_some();
        if remote.is_none() {
            ensure!(
                !inputs.iter().copied().any(on_device),
                Input,
                "an input is in device memory: copy it to the host first"
            );
            ensure!(
                !targets.iter().flatten().any(on_device),
                Input,
                "an output is in device memory, and the model is not"
            );
        }
        let span = |tensor: &Tensor| -> Result<Range<u64>> {
            let start = match remote.filter(|_| on_device(tensor)) {
                Some(remote) => remote.address(tensor)?,
                None => tensor.bytes().as_ptr().addr() as u64,
            };
            Ok(start..start + tensor.byte_len() as u64)
        };
        let overlap = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start) < a.end.min(b.end);
        let (mut slots, mut taken) = (Vec::with_capacity(targets.len()), Vec::<(&Port, Range<u64>)>::new());
        for (target, port) in targets.into_iter().zip(ports) {
            let Some(target) = target else {
                slots.push(Slot::Unbound);
                continue;
            };
            let own = span(&target)?;
            if let Some((other, _)) = taken.iter().find(|(_, other)| overlap(&own, other)) {
                bail!(Input, "the outputs '{}' and '{}' are given the same memory", other.name, port.name);
            }
            let mut is_direct = !on_device(&target) || remote.is_some_and(|remote| remote.can_write_in_place(&target));
            for input in inputs {
                is_direct &= !overlap(&own, &span(input)?);
            }
            taken.push((port, own));
            slots.push(if is_direct { Slot::Direct(target) } else { Slot::Copied(target) });
        }
        Ok(Self { slots, ports, remote })
    }

    /// Clones of those on the device, which are the same tensors.
    pub(crate) fn on_device(&self) -> Vec<Tensor> {
        self.slots.iter().filter_map(Slot::on_device).cloned().collect()
    }

    pub(crate) fn is_on_device(&self, output: usize) -> bool {
        self.slots.get(output).and_then(Slot::on_device).is_some()
    }

    /// The output's target, if the step that computes it may write there.
    pub(crate) fn take(&mut self, output: usize, dtype: DType, shape: &[usize]) -> Result<Option<Tensor>> {
        let Some(slot @ Slot::Direct(_)) = self.slots.get_mut(output) else { return Ok(None) };
        let Slot::Direct(target) = std::mem::replace(slot, Slot::Written) else { return Ok(None) };
        check_fit(&self.ports[output], &target, dtype, shape).map(|()| Some(target))
    }

    /// Gives them back after a run that ended before its last segment.
    pub(crate) fn unwritten(self) -> Vec<Option<Tensor>> {
        let tensor = |slot| if let Slot::Direct(target) | Slot::Copied(target) = slot { Some(target) } else { None };
        self.slots.into_iter().map(tensor).collect()
    }

    /// An output without a target goes to the device if `on_device`, and otherwise to the host.
    pub fn deliver(self, mut outputs: Vec<Tensor>, on_device: bool) -> Result<Vec<Tensor>> {
        let Self { slots, ports, remote } = self;
        let place = |output: Tensor, on_device| match (remote, on_device, output.device_memory().is_some()) {
            (Some(remote), true, true) => remote.detach(output),
            (Some(remote), true, false) => remote.detach(upload(remote, &output)?),
            (Some(remote), false, true) => download(remote, &output),
            _ => Ok(output),
        };
        if slots.is_empty() {
            return outputs.into_iter().map(|output| place(output, on_device)).collect();
        }
        // An output may be an input itself, so each gets memory of its own before any target is overwritten.
        let is_delicate = slots.iter().any(|slot| matches!(slot, Slot::Copied(_)));
        let owned = outputs.drain(..).zip(&slots).zip(ports).map(|((mut output, slot), port)| {
            let is_far = match slot {
                Slot::Written => return Ok(output),
                Slot::Unbound => on_device,
                Slot::Direct(target) | Slot::Copied(target) => {
                    check_fit(port, target, output.dtype(), output.shape())?;
                    if !is_delicate {
                        return Ok(output);
                    }
                    output.device_memory().is_some()
                }
            };
            output = place(output, is_far)?;
            if output.device_memory().is_none() {
                output.bytes_mut();
            }
            Ok(output)
        });
        let outputs = owned.collect::<Result<Vec<_>>>()?;
        let filled = outputs.into_iter().zip(slots).map(|(output, slot)| {
            let (Slot::Direct(mut target) | Slot::Copied(mut target)) = slot else { return Ok(output) };
            match remote.filter(|_| output.device_memory().or(target.device_memory()).is_some()) {
                Some(remote) => remote.copy(&output, &mut target)?,
                None => target.bytes_mut().copy_from_slice(output.bytes()),
            }
            Ok(target)
        });
        filled.collect()
    }
}

impl Slot {
    fn on_device(&self) -> Option<&Tensor> {
        let (Self::Direct(target) | Self::Copied(target)) = self else { return None };
        target.device_memory().map(|_| target)
    }
}

fn check_fit(port: &Port, target: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
    let (name, given) = (&port.name, (target.dtype(), target.shape()));
    ensure!(
        given == (dtype, shape),
        Input,
        "output '{name}' is {dtype} {shape:?}, but is given {} {:?}",
        given.0,
        given.1
    );
    Ok(())
}

pub(crate) fn upload(remote: &dyn Remote, tensor: &Tensor) -> Result<Tensor> {
    let mut copy = remote.allocate(tensor.dtype(), tensor.shape())?;
    remote.copy(tensor, &mut copy).map(|()| copy)
}

pub(crate) fn download(remote: &dyn Remote, tensor: &Tensor) -> Result<Tensor> {
    let mut copy = Tensor::zeros(tensor.dtype(), tensor.shape())?;
    remote.copy(tensor, &mut copy).map(|()| copy)
}
