//! From a call's dicts to a run's bindings, and from its results to a dict.

use numpy::{PyArrayDescr, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyString};
use scull::gpu::Stream;
use scull::hosting::error;
use scull::{Bindings, DType, TensorInfo, Value};

use crate::arrays::{carrier, native_type, to_array, to_target, to_tensor};
use crate::strided::dense_copy;
use crate::tensor::Tensor;
use crate::{dlpack, raised};

/// What a model, its contexts and its pending runs have in common.
pub struct Loaded {
    pub model: scull::Model,
    outputs: Vec<(Py<PyString>, Py<PyArrayDescr>)>,
    /// Where another library makes its tensors ready, for a run whose stream is not the caller's.
    intake: Option<Stream>,
}

/// A run's tensors. They outlive the run and are dropped with the GIL, since letting go of a Python object without it
/// takes a lock that a fork does not wait for.
pub struct Given {
    inputs: Vec<(PyBackedStr, Value)>,
    out: Vec<Out>,
}

struct Out {
    name: PyBackedStr,
    /// What the caller passed, and gets back.
    object: Py<PyAny>,
    /// The array that `target` writes to, if it is on the host.
    _array: Option<Py<PyUntypedArray>>,
    /// Until it is bound.
    target: Option<Value>,
}

impl Given {
    pub fn has_out(&self) -> bool {
        !self.out.is_empty()
    }

    pub fn bindings(&mut self) -> Bindings<'_> {
        let inputs = self.inputs.iter().map(|(name, value)| (&**name, value.clone())).collect();
        let targets = self.out.iter_mut().filter_map(|Out { name, target, .. }| Some((&**name, target.take()?)));
        targets.fold(inputs, |bindings: Bindings, (name, target)| bindings.output(name, target))
    }
}

/// Says where the outputs are to lie. By default they follow the inputs.
pub fn placed(bindings: Bindings<'_>, on_gpu: Option<bool>) -> Bindings<'_> {
    match on_gpu {
        Some(true) => bindings.outputs_on_gpu(),
        Some(false) => bindings.outputs_on_host(),
        None => bindings,
    }
}

/// A conversion may run Python code, during which another thread could change the caller's dict.
fn items<'py>(dict: &Bound<'py, PyDict>) -> PyResult<Vec<(PyBackedStr, Bound<'py, PyAny>)>> {
    dict.iter().map(|(name, value)| Ok((name.extract()?, value))).collect()
}

fn declared(tensors: &[TensorInfo], name: &str) -> Option<DType> {
    tensors.iter().find(|tensor| tensor.name == name).map(|tensor| tensor.dtype)
}

impl Loaded {
    pub fn new(py: Python<'_>, model: scull::Model) -> PyResult<Self> {
        let describe = |output: &TensorInfo| {
            Ok((PyString::new(py, &output.name).unbind(), PyArrayDescr::new(py, carrier(output.dtype))?.unbind()))
        };
        let outputs = model.outputs().iter().map(describe).collect::<PyResult<_>>()?;
        let intake = model.gpu().map(|gpu| gpu.stream(0)).transpose().map_err(raised)?;
        Ok(Self { model, outputs, intake })
    }

    /// `stream` is the caller's, if the run is queued on it before the call returns.
    pub fn take(
        &self,
        inputs: &Bound<'_, PyDict>,
        out: Option<&Bound<'_, PyDict>>,
        stream: Option<&Stream>,
    ) -> PyResult<Given> {
        let input = |(name, value): (PyBackedStr, Bound<'_, PyAny>)| {
            let tensor = match self.on_gpu("input", &name, &value, stream)? {
                Some(tensor) => tensor,
                None => self.on_host(&name, &value)?.into(),
            };
            Ok((name, tensor))
        };
        let inputs = items(inputs)?.into_iter().map(input).collect::<PyResult<_>>()?;
        let out = out.map(items).transpose()?.into_iter().flatten();
        Ok(Given { inputs, out: out.map(|(name, value)| self.out(name, value, stream)).collect::<PyResult<_>>()? })
    }

    fn on_host(&self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<scull::Tensor> {
        let expected = declared(self.model.inputs(), name).or_else(|| declared(self.model.optional_inputs(), name));
        // Beside a GPU, the copy that makes an array dense can also be the one into pinned memory.
        let strided =
            value.cast::<PyUntypedArray>().ok().filter(|array| self.intake.is_some() && !array.is_c_contiguous());
        match strided.and_then(|array| native_type(array, expected).map(|dtype| (array, dtype))) {
            Some((array, dtype)) => dense_copy(array, dtype, &self.model.input_pool()),
            None => to_tensor(name, value, expected),
        }
    }

    fn out(&self, name: PyBackedStr, object: Bound<'_, PyAny>, stream: Option<&Stream>) -> PyResult<Out> {
        if let target @ Some(_) = self.on_gpu("output", &name, &object, stream)? {
            return Ok(Out { name, object: object.unbind(), _array: None, target });
        }
        let array = match object.cast::<PyUntypedArray>() {
            Ok(array) => array.clone(),
            _ => object.py().import("scull._arrays")?.call_method1("as_output", (&*name, &object))?.cast_into()?,
        };
        // SAFETY: the array stays in `Given`, which outlives the run.
        let target = unsafe { to_target(&name, &array, declared(self.model.outputs(), &name)) }?;
        Ok(Out { name, object: object.unbind(), _array: Some(array.unbind()), target: Some(target.into()) })
    }

    /// `None` unless the model is on a GPU, and so is the value.
    fn on_gpu(
        &self,
        role: &str,
        name: &str,
        value: &Bound<'_, PyAny>,
        stream: Option<&Stream>,
    ) -> PyResult<Option<Value>> {
        let usable = self.model.gpu().zip(self.intake.as_ref());
        let Some((gpu, intake)) = usable.filter(|_| !value.is_instance_of::<PyUntypedArray>()) else { return Ok(None) };
        if let Ok(tensor) = value.cast::<Tensor>() {
            return Ok(Some((&tensor.get().0).into()));
        }
        let (Some(theirs), ours) = (dlpack::gpu_of(value)?, gpu.ordinal()) else { return Ok(None) };
        if theirs != ours {
            return Err(raised(error!(Input, "{role} '{name}' is on GPU {theirs}, and the model on GPU {ours}")));
        }
        let tensor =
            dlpack::import(&format!("{role} '{name}'"), value, gpu, stream.unwrap_or(intake), role == "output")?;
        if stream.is_none() {
            tensor.follow(intake).map_err(raised)?;
        }
        Ok(Some(tensor.into()))
    }

    /// The first so many of the model's outputs, by name.
    pub fn results<'py>(
        &self,
        py: Python<'py>,
        given: &Given,
        outputs: impl IntoIterator<Item = Value>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let results = PyDict::new(py);
        for (((name, descriptor), info), value) in self.outputs.iter().zip(self.model.outputs()).zip(outputs) {
            match (given.out.iter().find(|out| *out.name == *info.name), value) {
                (Some(out), _) => results.set_item(name, &out.object)?,
                (None, Value::Gpu(tensor)) => results.set_item(name, Tensor(tensor))?,
                (None, Value::Host(tensor)) => results.set_item(name, to_array(tensor, descriptor.bind(py))?)?,
            }
        }
        Ok(results)
    }
}
