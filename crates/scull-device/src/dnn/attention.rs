//! Attention as cuDNN's single fused operation.

use super::descriptor::{Library, Value};
use super::graph::{Description, Layout, Role};
use crate::sys::cudnn::*;
use crate::{Element, Error, Result, Version};

const FIRST_VERSION: Version = Version::new(9, 13, 1);

/// `output = softmax(scale * query keyᵀ) value`, with no mask. Every tensor is `[batch, heads, sequence, head size]`
/// with its last dimension contiguous; the other strides are free, so a packed QKV needs no copy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// `F16` or `Bf16`.
    pub element: Element,
    pub query: Layout,
    pub key: Layout,
    pub value: Layout,
    pub output: Layout,
    /// A power of two, in bytes, that divides every operand's address.
    pub alignment: usize,
}

impl Attention {
    pub(super) fn describe(&self, library: &Library) -> Result<Description> {
        self.check(library.version)?;
        let mut graph = Description::new(library, self.element, self.alignment)?;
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
        heads_fit && key[..3] == value[..3] && query[..3] == output[..3] && query[3] == key[3] && value[3] == output[3]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Libraries;

    fn packed(head: usize) -> Attention {
        let part = Layout { dims: vec![2, 4, 50, head], strides: vec![50 * 12 * head, head, 12 * head, 1] };
        let output = Layout::row_major(&part.dims);
        Attention { element: Element::F16, query: part.clone(), key: part.clone(), value: part, output, alignment: 16 }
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
        ] {
            assert!(problem.check(version).unwrap_err().to_string().contains(reason), "{problem:?}");
        }
    }

    #[test]
    #[ignore = "needs cuDNN"]
    fn cudnn_accepts_a_packed_projection() {
        packed(64).describe(&Libraries::shared().cudnn().unwrap()).unwrap().finalize(None).unwrap();
    }
}
