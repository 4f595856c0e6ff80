//! Tensors that borrow NumPy's memory, and NumPy arrays that own a tensor's.

use std::ptr;

use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use scull::hosting::error;
use scull::{DType, Tensor};

use crate::raised;

/// NumPy's name for the type that carries `dtype`. It has no bf16, whose bits travel as uint16, as in Paddle.
pub fn carrier(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 => "float16",
        DType::F32 => "float32",
        DType::F64 => "float64",
        DType::I8 => "int8",
        DType::I16 => "int16",
        DType::I32 => "int32",
        DType::I64 => "int64",
        DType::U8 => "uint8",
        DType::U16 | DType::BF16 => "uint16",
        DType::U32 => "uint32",
        DType::U64 => "uint64",
        DType::Bool => "bool",
    }
}

pub fn name_of(dtype: DType) -> &'static str {
    if dtype == DType::BF16 { "bfloat16" } else { carrier(dtype) }
}

fn element_type(descriptor: &Bound<'_, PyArrayDescr>, expected: Option<DType>) -> Option<DType> {
    Some(match (descriptor.kind(), descriptor.itemsize()) {
        (b'u', 2) if expected == Some(DType::BF16) => DType::BF16,
        (b'V', 2) if descriptor.to_string() == "bfloat16" => DType::BF16,
        (b'f', 2) => DType::F16,
        (b'f', 4) => DType::F32,
        (b'f', 8) => DType::F64,
        (b'i', 1) => DType::I8,
        (b'i', 2) => DType::I16,
        (b'i', 4) => DType::I32,
        (b'i', 8) => DType::I64,
        (b'u', 1) => DType::U8,
        (b'u', 2) => DType::U16,
        (b'u', 4) => DType::U32,
        (b'u', 8) => DType::U64,
        (b'b', 1) => DType::Bool,
        _ => return None,
    })
}

/// The elements of a dense array, kept alive by a reference to it.
struct Elements {
    _array: Option<Py<PyUntypedArray>>,
    data: *mut [u8],
}

// SAFETY: a `Py` may be dropped on any thread. As with NumPy's own functions, the caller must not write to the array,
// or read one that is being written, until the run has ended.
unsafe impl Send for Elements {}
// SAFETY: as above.
unsafe impl Sync for Elements {}

impl Elements {
    fn of(array: &Bound<'_, PyUntypedArray>, dtype: DType) -> *mut [u8] {
        // SAFETY: `array` is a live NumPy array.
        let data = ptr::NonNull::new(unsafe { (*array.as_array_ptr()).fields.data }.cast());
        ptr::slice_from_raw_parts_mut(data.unwrap_or(ptr::NonNull::dangling()).as_ptr(), array.len() * dtype.size())
    }
}

impl AsRef<[u8]> for Elements {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the array is dense and this long, and NumPy neither frees nor resizes one that is referenced.
        unsafe { &*self.data }
    }
}

impl AsMut<[u8]> for Elements {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and only `to_target` lends the elements for writing, of an array that allows it.
        unsafe { &mut *self.data }
    }
}

/// The type of an array that [`dense_copy`](crate::strided::dense_copy) can copy.
pub fn native_type(array: &Bound<'_, PyUntypedArray>, expected: Option<DType>) -> Option<DType> {
    element_type(&array.dtype(), expected).filter(|_| array.dtype().is_native_byteorder() != Some(false))
}

fn is_dense(array: &Bound<'_, PyUntypedArray>) -> bool {
    array.is_c_contiguous() && array.dtype().is_native_byteorder() != Some(false)
}

/// The input `name`. Only what is not a dense array in the machine's byte order goes through Python.
pub fn to_tensor(name: &str, value: &Bound<'_, PyAny>, expected: Option<DType>) -> PyResult<Tensor> {
    let array = match value.cast::<PyUntypedArray>() {
        Ok(array) if is_dense(array) => array.clone(),
        _ => {
            let arguments = (name, value, expected.map(name_of));
            value.py().import("scull._arrays")?.call_method1("dense_array", arguments)?.cast_into()?
        }
    };
    let descriptor = array.dtype();
    let Some(dtype) = element_type(&descriptor, expected).filter(|_| is_dense(&array)) else {
        return Err(raised(error!(Input, "input '{name}' holds {descriptor}, which no model takes")));
    };
    if let Some(expected) = expected.filter(|&expected| expected != dtype) {
        return Err(raised(error!(Input, "input '{name}' must be {}, found {descriptor}", name_of(expected))));
    }
    let elements = Elements { _array: Some(array.clone().unbind()), data: Elements::of(&array, dtype) };
    Tensor::from_owner(dtype, array.shape(), elements).map_err(|error| raised(error.at(format_args!("input '{name}'"))))
}

/// A tensor that writes the output `name` to an array.
///
/// # Safety
/// The caller keeps a reference to the array for as long as the tensor is read or written. The tensor holds none,
/// since a run that fails drops it without the GIL.
pub unsafe fn to_target(name: &str, array: &Bound<'_, PyUntypedArray>, expected: Option<DType>) -> PyResult<Tensor> {
    let refused = |cause: &str| raised(error!(Input, "the array for output '{name}' {cause}"));
    let descriptor = array.dtype();
    let dtype = element_type(&descriptor, expected).ok_or_else(|| refused(&format!("holds {descriptor}")))?;
    if !is_dense(array) {
        return Err(refused("is not contiguous in row-major order and the machine's byte order"));
    }
    // SAFETY: `array` is a live NumPy array.
    if unsafe { (*array.as_array_ptr()).fields.flags } & npyffi::NPY_ARRAY_WRITEABLE == 0 {
        return Err(refused("is read-only"));
    }
    let elements = Elements { _array: None, data: Elements::of(array, dtype) };
    Tensor::in_buffer(dtype, array.shape(), elements).map_err(|error| raised(error.at(format_args!("output '{name}'"))))
}

/// The base object of an output array.
#[pyclass(frozen, module = "scull._native")]
struct Memory {
    _tensor: Tensor,
}

/// A writable array of type `descriptor`, which must be the [`carrier`] of the tensor's type. It copies only a tensor
/// that shares its memory with an input, a weight or another output.
pub fn to_array<'py>(mut tensor: Tensor, descriptor: &Bound<'py, PyArrayDescr>) -> PyResult<Bound<'py, PyAny>> {
    let py = descriptor.py();
    assert_eq!(descriptor.itemsize(), tensor.dtype().size(), "an output is not of its declared type");
    let mut shape: Vec<_> = tensor.shape().iter().map(|&size| size as npy_intp).collect();
    let data = tensor.as_bytes_mut().as_mut_ptr();
    let memory = Bound::new(py, Memory { _tensor: tensor })?;
    // SAFETY: `data` is a dense block of this shape and element size. It does not move with the tensor, which nothing
    // else shares or touches, and which the array keeps as its base. Both calls take over the references given to them.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.clone().into_dtype_ptr(),
            shape.len() as _,
            shape.as_mut_ptr(),
            ptr::null_mut(),
            data.cast(),
            npyffi::NPY_ARRAY_WRITEABLE,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), memory.into_ptr()) != 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(array)
    }
}
