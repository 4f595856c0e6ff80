//! Internal to Scull, with no stable API: the GPU backend.
