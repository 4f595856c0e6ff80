//! Attention as cuDNN's single fused operation, or with a mask as the graph that its fused engines recognise.

use super::descriptor::{Descriptor, Library, Value};
use super::graph::{Description, Layout, Role, data_type};
use crate::sys::cudnn::*;
use crate::{Element, Error, Result, Version};

const FIRST_VERSION: Version = Version::new(9, 13, 1);

/// `output = softmax(scale * query keyᵀ + mask) value`. Every tensor is `[batch, heads, sequence, head size]`
/// with its last dimension contiguous; the other strides are free, so a packed QKV needs no copy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// `F16` or `Bf16`.
    pub element: Element,
    pub query: Layout,
    pub key: Layout,
    pub value: Layout,
    /// `[batch, heads, queries, keys]`, of which the first three may be 1.
    pub mask: Option<Layout>,
    /// Query `i` sees only keys `0..=i`.
    pub causal: bool,
    pub output: Layout,
    /// A power of two, in bytes, that divides every operand's address.
    pub alignment: usize,
}

impl Attention {
    pub(super) fn describe(&self, library: &Library) -> Result<Description> {
        self.check(library.version)?;
        let mut graph = Description::new(library, self.element, self.alignment)?;
        if self.mask.is_some() || self.causal {
            return self.spell_out(&mut graph).map(|()| graph);
        }
        let attributes = [
            (CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, Value::Child(&graph.tensor(Role::Query, &self.query)?)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, Value::Child(&graph.tensor(Role::Key, &self.key)?)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, Value::Child(&graph.tensor(Role::Value, &self.value)?)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, Value::Child(&graph.tensor(Role::Output, &self.output)?)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, Value::Child(&graph.scalar(Role::Scale)?)),
        ];
        graph.operation(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, &attributes)?;
        Ok(graph)
    }

    /// The single operation takes no mask before version 9.21.
    fn spell_out(&self, graph: &mut Description) -> Result<()> {
        let mut keys = self.key.clone();
        keys.dims.swap(2, 3);
        keys.strides.swap(2, 3);
        let [square, rows] =
            [keys.dims[3], 1].map(|last| Layout::row_major(&[&self.query.dims[..3], &[last]].concat()));
        let apply = |graph: &mut Description, mode, operands: &[&Descriptor]| {
            let y = graph.intermediate(&square)?;
            graph.pointwise_in(graph.compute_type(), (mode, None), operands, &y).map(|()| y)
        };

        let (query, keys) = (graph.tensor(Role::Query, &self.query)?, graph.tensor(Role::Key, &keys)?);
        let (products, scale) = (graph.intermediate(&square)?, graph.scalar(Role::Scale)?);
        graph.matmul(&query, &keys, &products)?;
        let mut scores = apply(graph, CUDNN_POINTWISE_MUL, &[&products, &scale])?;
        if let Some(mask) = &self.mask {
            let mask = graph.tensor(Role::Mask, mask)?;
            scores = apply(graph, CUDNN_POINTWISE_ADD, &[&scores, &mask])?;
        }
        if self.causal {
            let mut typed = |code, mode, operands: &[&Descriptor]| {
                let y = graph.intermediate_of(Value::Enum(CUDNN_TYPE_DATA_TYPE, code), &square)?;
                graph.pointwise_in(Value::Enum(CUDNN_TYPE_DATA_TYPE, code), mode, operands, &y).map(|()| y)
            };
            let row = typed(CUDNN_DATA_INT32, (CUDNN_POINTWISE_GEN_INDEX, Some(2)), &[&scores])?;
            let column = typed(CUDNN_DATA_INT32, (CUDNN_POINTWISE_GEN_INDEX, Some(3)), &[&scores])?;
            let visible = typed(CUDNN_DATA_BOOLEAN, (CUDNN_POINTWISE_CMP_GE, None), &[&row, &column])?;
            let hidden = graph.scalar(Role::Hidden)?;
            scores = apply(graph, CUDNN_POINTWISE_BINARY_SELECT, &[&scores, &hidden, &visible])?;
        }
        let largest = graph.reduced(CUDNN_REDUCE_TENSOR_MAX, &scores, &rows)?;
        let shifted = apply(graph, CUDNN_POINTWISE_SUB, &[&scores, &largest])?;
        let powers = apply(graph, CUDNN_POINTWISE_EXP, &[&shifted])?;
        let total = graph.reduced(CUDNN_REDUCE_TENSOR_ADD, &powers, &rows)?;
        // Nothing reads these statistics, but without them cuDNN offers no engine.
        let (logarithm, statistics) = (graph.intermediate(&rows)?, graph.intermediate(&rows)?);
        graph.pointwise(CUDNN_POINTWISE_LOG, &total, None, &logarithm)?;
        graph.pointwise(CUDNN_POINTWISE_ADD, &largest, Some(&logarithm), &statistics)?;
        let weights = graph.intermediate_of(data_type(self.element), &square)?;
        graph.pointwise(CUDNN_POINTWISE_DIV, &powers, Some(&total), &weights)?;
        let (value, output) = (graph.tensor(Role::Value, &self.value)?, graph.tensor(Role::Output, &self.output)?);
        graph.matmul(&weights, &value, &output)
    }

    fn check(&self, version: Version) -> Result<()> {
        let all = |test: fn(&Layout) -> bool| [&self.query, &self.key, &self.value, &self.output].into_iter().all(test);
        let problem = if version < FIRST_VERSION {
            &format!("it needs version {FIRST_VERSION} and this is {version}")
        } else if !matches!(self.element, Element::F16 | Element::Bf16) {
            "it is not in f16 or bf16"
        } else if !all(|layout| layout.has_rank(4) && !layout.dims.contains(&0)) {
            "a tensor is empty or not of rank 4"
        } else if !all(|layout| layout.dims[3] % 8 == 0 && layout.strides[3] == 1) {
            "a head is not a contiguous multiple of 8 elements"
        } else if !self.sizes_agree() {
            "its sizes disagree"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("cuDNN cannot take this attention, as {problem}: {self:?}")))
    }

    fn sizes_agree(&self) -> bool {
        let [query, key, value, output] = [&self.query, &self.key, &self.value, &self.output].map(|l| &l.dims);
        let heads_fit = query[0] == key[0] && query[1] % key[1] == 0;
        let scores = [query[0], query[1], query[2], key[2]];
        let broadcasts =
            |mask: &Layout| (0..4).all(|axis| mask.dims[axis] == scores[axis] || (axis < 3 && mask.dims[axis] == 1));
        let mask_fits = self.mask.as_ref().is_none_or(|mask| mask.has_rank(4) && broadcasts(mask));
        heads_fit
            && mask_fits
            && key[..3] == value[..3]
            && query[..3] == output[..3]
            && query[3] == key[3]
            && value[3] == output[3]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Libraries;

    fn packed(head: usize) -> Attention {
        let part = Layout { dims: vec![2, 4, 50, head], strides: vec![50 * 12 * head, head, 12 * head, 1] };
        let output = Layout::row_major(&part.dims);
        Attention {
            element: Element::F16,
            query: part.clone(),
            key: part.clone(),
            value: part,
            mask: None,
            causal: false,
            output,
            alignment: 16,
        }
    }

    #[test]
    fn unsupported_problems_are_refused_with_the_reason() {
        packed(64).check(FIRST_VERSION).unwrap();
        for (problem, version, reason) in [
            (packed(64), Version::new(9, 13, 0), "needs version 9.13.1"),
            (Attention { element: Element::F32, ..packed(64) }, FIRST_VERSION, "f16 or bf16"),
            (Attention { key: Layout::row_major(&[8, 8]), ..packed(64) }, FIRST_VERSION, "rank 4"),
            (packed(15), FIRST_VERSION, "multiple of 8"),
            (Attention { key: packed(32).key, ..packed(64) }, FIRST_VERSION, "sizes disagree"),
            (
                Attention { mask: Some(Layout::row_major(&[2, 1, 50, 1])), ..packed(64) },
                FIRST_VERSION,
                "sizes disagree",
            ),
        ] {
            assert!(problem.check(version).unwrap_err().to_string().contains(reason), "{problem:?}");
        }
    }

    #[test]
    #[ignore = "needs cuDNN"]
    fn cudnn_accepts_a_packed_projection() {
        let (library, mask) = (Libraries::shared().cudnn().unwrap(), Some(Layout::row_major(&[2, 1, 1, 50])));
        for (mask, causal) in [(None, false), (None, true), (mask.clone(), false), (mask, true)] {
            Attention { mask, causal, ..packed(64) }.describe(&library).unwrap().finalize(None).unwrap();
        }
    }
}
