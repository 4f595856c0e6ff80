//! Internal to Scull, with no stable API: passes, memory planning and the backend interface.
