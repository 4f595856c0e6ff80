//! The host's allocator, in which compilers, libraries and large inputs leave much that is free.

/// Gives the heap's free pages back to the system. glibc would keep them, for each thread apart.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
