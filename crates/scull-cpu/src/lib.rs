//! Internal to Scull, with no stable API: the CPU backend.
