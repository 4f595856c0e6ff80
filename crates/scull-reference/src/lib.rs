//! Internal to Scull, with no stable API: the reference interpreter.
