//! Internal to Scull, with no stable API: GPU libraries loaded at run time.
