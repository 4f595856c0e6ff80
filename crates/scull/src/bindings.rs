//! What one run reads, and where it writes.

use scull_compile::Request;
use scull_import::Variant;
use scull_ir::{bail, ensure, error};

use crate::loaded::Loaded;
use crate::{DType, Result, Tensor, TensorInfo, gpu};

/// The ending of the name under which a tensor's sequence offsets are passed.
pub const OFFSETS_SUFFIX: &str = ".lod";

/// A tensor, wherever it lies.
#[derive(Clone, Debug)]
pub enum Value {
    /// In ordinary host memory.
    Host(Tensor),
    /// In device, pinned or managed memory.
    Gpu(gpu::Tensor),
}

impl Value {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.inner().dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.inner().shape()
    }

    /// Whether it is [`Value::Gpu`].
    pub fn is_on_gpu(&self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    /// The tensor itself if it is on the host, and otherwise a copy.
    pub fn into_host(self) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor),
            Self::Gpu(tensor) => tensor.to_host(),
        }
    }

    fn inner(&self) -> &scull_ir::Tensor {
        match self {
            Self::Host(tensor) => &tensor.0,
            Self::Gpu(tensor) => &tensor.0,
        }
    }

    fn into_inner(self) -> scull_ir::Tensor {
        match self {
            Self::Host(tensor) => tensor.0,
            Self::Gpu(tensor) => tensor.0.clone(),
        }
    }

    pub(crate) fn wrap(tensor: scull_ir::Tensor) -> Self {
        if tensor.device_memory().is_some() { Self::Gpu(gpu::Tensor(tensor)) } else { Self::Host(Tensor(tensor)) }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor)
    }
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        Self::Host(tensor.clone())
    }
}

impl From<gpu::Tensor> for Value {
    fn from(tensor: gpu::Tensor) -> Self {
        Self::Gpu(tensor)
    }
}

impl From<&gpu::Tensor> for Value {
    fn from(tensor: &gpu::Tensor) -> Self {
        Self::Gpu(tensor.clone())
    }
}

/// The tensors of one run, by name and in any order. The run keeps them for as long as it needs them.
#[derive(Debug, Default)]
#[must_use]
pub struct Bindings<'a> {
    inputs: Vec<(&'a str, Value)>,
    outputs: Vec<(&'a str, Value)>,
    request: Request,
    wants_host: bool,
}

/// Bindings in the model's order.
pub(crate) struct Bound {
    pub inputs: Vec<scull_ir::Tensor>,
    /// Empty if the caller owns no output.
    pub targets: Vec<Option<scull_ir::Tensor>>,
    pub request: Request,
    /// What the inputs tell of the graph that is needed.
    pub variant: Variant,
}

impl<'a> Bindings<'a> {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input, without copying it. If any is on the GPU, the outputs stay there.
    pub fn input(mut self, name: &'a str, tensor: impl Into<Value>) -> Self {
        let tensor = tensor.into();
        self.request.on_device |= tensor.is_on_gpu();
        self.inputs.push((name, tensor));
        self
    }

    /// Has an output written to this tensor, which must have its type and shape, and which comes back in its place
    /// among the results. It may be an input too. After a failed run its contents are unspecified.
    pub fn output(mut self, name: &'a str, tensor: impl Into<Value>) -> Self {
        self.outputs.push((name, tensor.into()));
        self
    }

    /// Leaves on the model's GPU, if it has one, the outputs that are given no tensor.
    pub fn outputs_on_gpu(mut self) -> Self {
        (self.request.on_device, self.wants_host) = (true, false);
        self
    }

    /// Brings to the host the outputs that are given no tensor, although an input is on the GPU.
    pub fn outputs_on_host(mut self) -> Self {
        self.wants_host = true;
        self
    }

    /// Makes the run wait for the tuning that a GPU otherwise does in the background once these shapes repeat.
    pub fn tuned(mut self) -> Self {
        self.request.tune = true;
        self
    }

    /// Keeps a large batch from being run in pieces, as a GPU otherwise does to hide its copies.
    pub fn whole(mut self) -> Self {
        self.request.whole = true;
        self
    }

    pub(crate) fn of<T>(inputs: &[(&'a str, &'a T)]) -> Self
    where
        &'a T: Into<Value>,
    {
        inputs.iter().map(|&(name, tensor)| (name, tensor)).collect()
    }

    /// An input whose offsets are left out is one sequence.
    pub(crate) fn bind(self, model: &Loaded) -> Result<Bound> {
        let position = |name: &str| model.positions.get(name).copied();
        let mut inputs = vec![None; model.inputs.len() + model.optional_inputs.len()];
        for (name, tensor) in self.inputs {
            let Some(index) = position(name) else {
                bail!(Input, "the model has no input '{name}': it takes {}", names(&model.inputs));
            };
            ensure!(inputs[index].replace(tensor.into_inner()).is_none(), Input, "input '{name}' is given twice");
        }
        for (index, TensorInfo { name, .. }) in model.inputs.iter().enumerate() {
            if inputs[index].is_none() {
                let owner = name.strip_suffix(OFFSETS_SUFFIX).and_then(position);
                let rows = owner.and_then(|owner| inputs[owner].as_ref()?.shape().first().copied());
                let missing = || error!(Input, "input '{name}' is missing: the model takes {}", names(&model.inputs));
                inputs[index] = Some(scull_ir::Tensor::from_slice(&[2], &[0, rows.ok_or_else(missing)? as i64])?);
            }
        }
        let mut targets = vec![None; if self.outputs.is_empty() { 0 } else { model.outputs.len() }];
        for (name, tensor) in self.outputs {
            let Some(index) = model.outputs.iter().rposition(|output| output.name == name) else {
                bail!(Input, "the model has no output '{name}': it gives {}", names(&model.outputs));
            };
            ensure!(targets[index].replace(tensor.into_inner()).is_none(), Input, "output '{name}' is given twice");
        }
        let request = Request { on_device: self.request.on_device && !self.wants_host, ..self.request };
        let mut variant = Variant::default();
        if let Some(variants) = &model.variants {
            variant.ranks.clone_from(&variants.usual.ranks);
            for (index, (info, tensor)) in model.inputs.iter().chain(&model.optional_inputs).zip(&inputs).enumerate() {
                match tensor {
                    Some(tensor) if info.has_any_rank => {
                        _ = variant.ranks.insert(info.name.clone(), tensor.shape().len())
                    }
                    Some(_) => {}
                    None => _ = variant.ranks.remove(&info.name),
                }
                variant.given.extend((index >= model.inputs.len() && tensor.is_some()).then(|| info.name.clone()));
            }
        }
        Ok(Bound { inputs: inputs.into_iter().flatten().collect(), targets, request, variant })
    }
}

/// Named inputs.
impl<'a, T: Into<Value>> FromIterator<(&'a str, T)> for Bindings<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, T)>>(inputs: I) -> Self {
        inputs.into_iter().fold(Self::new(), |bindings, (name, tensor)| bindings.input(name, tensor))
    }
}

pub(crate) fn on_host(outputs: Vec<Value>) -> Result<Vec<Tensor>> {
    outputs.into_iter().map(Value::into_host).collect()
}

fn names(tensors: &[TensorInfo]) -> String {
    tensors.iter().map(|tensor| format!("'{}'", tensor.name)).collect::<Vec<_>>().join(", ")
}
