//! Internal to Scull, with no stable API: tensors, symbolic sizes and the operator set.
