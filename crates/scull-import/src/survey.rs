//! What a model's file says of itself, whether or not it can be imported.

use std::collections::BTreeMap;

use scull_ir::DType;

/// A file's inputs and operators, under the file's own names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// Each as it is shown to people, such as `x: f32 [?, 3, 48, ?]`.
    pub inputs: Vec<String>,
    /// How often each occurs, inside branches, loops and functions too.
    pub operators: BTreeMap<String, usize>,
    /// The nodes that Scull cannot run, with the reason unless it lacks the whole operator.
    pub unsupported: Vec<String>,
}

impl Survey {
    pub(crate) fn add_node(&mut self, operator: &str, name: &str, is_supported: bool) {
        *self.operators.entry(operator.into()).or_default() += 1;
        self.unsupported.extend((!is_supported).then(|| format!("{operator} '{name}'")));
    }

    /// A negative size is open.
    pub(crate) fn add_input(&mut self, name: &str, declared: Option<(DType, Vec<i64>)>) {
        let size = |&size: &i64| if size < 0 { "?".into() } else { size.to_string() };
        self.inputs.push(match declared {
            Some((dtype, sizes)) => {
                format!("{name}: {dtype} [{}]", sizes.iter().map(size).collect::<Vec<_>>().join(", "))
            }
            None => format!("{name}: no tensor of a supported type and a declared rank"),
        });
    }
}
