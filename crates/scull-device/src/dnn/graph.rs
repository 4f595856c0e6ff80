//! The tensors and operations of a graph. None of this needs a GPU.

use super::descriptor::{Descriptor, Library, Value};
use crate::error::narrow;
use crate::sys::Handle;
use crate::sys::cudnn::*;
use crate::{Element, Error, Result};

/// A tensor's sizes in cuDNN's logical order, and strides in elements that give its order in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub dims: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Layout {
    /// Dense, with the last dimension innermost.
    pub fn row_major(dims: &[usize]) -> Self {
        Self::dense(dims, (0..dims.len()).rev())
    }

    /// Dense, for `dims` given as `[N, C, spatial...]` and stored as `[N, spatial..., C]`.
    pub fn channels_last(dims: &[usize]) -> Self {
        Self::dense(dims, [1].into_iter().chain((2..dims.len()).rev()).chain([0]).filter(|&axis| axis < dims.len()))
    }

    fn dense(dims: &[usize], innermost_first: impl Iterator<Item = usize>) -> Self {
        let mut strides = vec![0; dims.len()];
        let mut stride = 1usize;
        for axis in innermost_first {
            strides[axis] = stride;
            stride = stride.saturating_mul(dims[axis]);
        }
        Self { dims: dims.to_vec(), strides }
    }

    pub(super) fn has_rank(&self, rank: usize) -> bool {
        self.dims.len() == rank && self.strides.len() == rank
    }
}

/// A tensor that the caller supplies. The value is its id in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Input = 1,
    Weights,
    Residual,
    Bias,
    Query,
    Key,
    Value,
    Mask,
    Scale,
    /// The score of a key that the causal order hides.
    Hidden,
    Output,
}

pub(super) fn integers(values: &[usize]) -> Result<Vec<i64>> {
    values.iter().map(|&value| narrow(value, "a size given to cuDNN")).collect()
}

/// A graph being described.
pub(super) struct Description {
    pub library: Library,
    pub element: Element,
    pub roles: Vec<Role>,
    pub operations: Vec<Descriptor>,
    alignment: i64,
    last_id: i64,
}

impl Description {
    pub fn new(library: &Library, element: Element, alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() || alignment < element.bytes() {
            return Err(Error::Invalid(format!("{alignment} bytes is not an alignment for {element:?} tensors")));
        }
        Ok(Self {
            library: library.clone(),
            element,
            roles: Vec::new(),
            operations: Vec::new(),
            // No engine asks for more.
            alignment: alignment.min(128) as i64,
            last_id: Role::Output as i64,
        })
    }

    /// The type of sums and of values between operations.
    pub fn compute_type(&self) -> Value<'static> {
        data_type(if self.element == Element::F64 { Element::F64 } else { Element::F32 })
    }

    /// A scaling factor, which must have the compute type.
    pub fn factor(&self, value: f32) -> Value<'static> {
        if self.element == Element::F64 { Value::Double(value.into()) } else { Value::Single(value) }
    }

    pub fn tensor(&mut self, role: Role, layout: &Layout) -> Result<Descriptor> {
        self.roles.push(role);
        self.describe_tensor(role as i64, layout, data_type(self.element), None)
    }

    /// One number of the compute type, read from the host.
    pub fn scalar(&mut self, role: Role) -> Result<Descriptor> {
        self.roles.push(role);
        let layout = Layout::row_major(&[1; 4]);
        self.describe_tensor(role as i64, &layout, self.compute_type(), Some(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
    }

    /// A value between two operations, which is never stored.
    pub fn intermediate(&mut self, layout: &Layout) -> Result<Descriptor> {
        self.intermediate_of(self.compute_type(), layout)
    }

    pub fn intermediate_of(&mut self, element: Value<'_>, layout: &Layout) -> Result<Descriptor> {
        self.last_id += 1;
        self.describe_tensor(self.last_id, layout, element, Some(CUDNN_ATTR_TENSOR_IS_VIRTUAL))
    }

    fn describe_tensor(&self, id: i64, layout: &Layout, element: Value<'_>, flag: Option<i32>) -> Result<Descriptor> {
        let (dims, strides) = (integers(&layout.dims)?, integers(&layout.strides)?);
        let mut attributes = vec![
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integer(id)),
            (CUDNN_ATTR_TENSOR_DATA_TYPE, element),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Value::Integers(&dims)),
            (CUDNN_ATTR_TENSOR_STRIDES, Value::Integers(&strides)),
            // What is not in the caller's memory takes the alignment that NVIDIA's frontend gives it.
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Integer(if flag.is_some() { 16 } else { self.alignment })),
        ];
        attributes.extend(flag.map(|flag| (flag, Value::Bool(true))));
        Descriptor::new(&self.library, CUDNN_BACKEND_TENSOR_DESCRIPTOR, &attributes)
    }

    pub fn operation(&mut self, kind: i32, attributes: &[(i32, Value<'_>)]) -> Result<()> {
        self.operations.push(Descriptor::new(&self.library, kind, attributes)?);
        Ok(())
    }

    pub fn pointwise(&mut self, mode: i32, x: &Descriptor, other: Option<&Descriptor>, y: &Descriptor) -> Result<()> {
        let operands: Vec<_> = [x].into_iter().chain(other).collect();
        self.pointwise_in(self.compute_type(), (mode, None), &operands, y)
    }

    /// Takes one to three operands. Only the mode that counts along an axis has one.
    pub fn pointwise_in(
        &mut self,
        precision: Value<'_>,
        (mode, axis): (i32, Option<i64>),
        operands: &[&Descriptor],
        y: &Descriptor,
    ) -> Result<()> {
        let mut settings = vec![
            (CUDNN_ATTR_POINTWISE_MODE, Value::Enum(CUDNN_TYPE_POINTWISE_MODE, mode)),
            (CUDNN_ATTR_POINTWISE_MATH_PREC, precision),
        ];
        settings.extend(axis.map(|axis| (CUDNN_ATTR_POINTWISE_AXIS, Value::Integer(axis))));
        let settings = Descriptor::new(&self.library, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &settings)?;
        let mut attributes = vec![
            (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, Value::Child(&settings)),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, Value::Child(y)),
            (CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, self.factor(1.0)),
            (CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, self.factor(1.0)),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        attributes.extend(names.into_iter().zip(operands.iter().map(|operand| Value::Child(operand))));
        self.operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, &attributes)
    }

    pub fn matmul(&mut self, a: &Descriptor, b: &Descriptor, product: &Descriptor) -> Result<()> {
        let settings = [(CUDNN_ATTR_MATMUL_COMP_TYPE, self.compute_type())];
        let settings = Descriptor::new(&self.library, CUDNN_BACKEND_MATMUL_DESCRIPTOR, &settings)?;
        let attributes = [
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, Value::Child(a)),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, Value::Child(b)),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, Value::Child(product)),
            (CUDNN_ATTR_OPERATION_MATMUL_DESC, Value::Child(&settings)),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, &attributes)
    }

    /// Over the axes that have size 1 in `result`.
    pub fn reduced(&mut self, operator: i32, x: &Descriptor, result: &Layout) -> Result<Descriptor> {
        let settings = [
            (CUDNN_ATTR_REDUCTION_OPERATOR, Value::Enum(CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, operator)),
            (CUDNN_ATTR_REDUCTION_COMP_TYPE, self.compute_type()),
        ];
        let settings = Descriptor::new(&self.library, CUDNN_BACKEND_REDUCTION_DESCRIPTOR, &settings)?;
        let y = self.intermediate(result)?;
        let attributes = [
            (CUDNN_ATTR_OPERATION_REDUCTION_DESC, Value::Child(&settings)),
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, Value::Child(x)),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, Value::Child(&y)),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, &attributes)?;
        Ok(y)
    }

    /// The finished graph. Without a handle it is only validated.
    pub fn finalize(&self, handle: Option<Handle>) -> Result<Descriptor> {
        let mut attributes = vec![(CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Children(&self.operations))];
        attributes.extend(handle.map(|handle| (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Value::Session(handle))));
        Descriptor::new(&self.library, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &attributes)
    }
}

pub(super) fn data_type(element: Element) -> Value<'static> {
    let code = match element {
        Element::F16 => CUDNN_DATA_HALF,
        Element::Bf16 => CUDNN_DATA_BFLOAT16,
        Element::Tf32 | Element::F32 => CUDNN_DATA_FLOAT,
        Element::F64 => CUDNN_DATA_DOUBLE,
        Element::Byte => CUDNN_DATA_INT8,
    };
    Value::Enum(CUDNN_TYPE_DATA_TYPE, code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dense_layouts_have_the_expected_strides() {
        assert_eq!(Layout::row_major(&[2, 3, 5, 7]).strides, [105, 35, 7, 1]);
        assert_eq!(Layout::channels_last(&[2, 3, 5, 7]).strides, [105, 1, 21, 3]);
        assert_eq!(Layout::channels_last(&[2, 3, 5]).strides, [15, 1, 3]);
        assert_eq!(Layout::channels_last(&[2]).strides, [1]);
    }
}
