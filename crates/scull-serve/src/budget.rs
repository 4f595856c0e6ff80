//! Bounds the bytes of all the requests and answers that the server holds.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use crate::refusal::{Outcome, refuse};

#[derive(Clone)]
pub struct Budget {
    held: Arc<AtomicUsize>,
    most: usize,
}

/// A share of the budget, which returns when it is dropped.
pub struct Lease {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(most: usize) -> Self {
        Self { held: Arc::default(), most }
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub fn lease(&self) -> Lease {
        Lease { budget: self.clone(), bytes: 0 }
    }

    /// An answer is never refused, but keeps new requests out until it has been sent.
    pub fn counting(&self, bytes: Bytes) -> Bytes {
        struct Counted(Bytes, #[expect(dead_code, reason = "it acts when it is dropped")] Lease);
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let mut lease = self.lease();
        _ = lease.grow(bytes.len());
        Bytes::from_owner(Counted(bytes, lease))
    }
}

impl Lease {
    /// It grows even where that fails.
    pub fn grow(&mut self, bytes: usize) -> Outcome<()> {
        self.bytes += bytes;
        if self.budget.held.fetch_add(bytes, Relaxed) + bytes > self.budget.most {
            refuse!(SERVICE_UNAVAILABLE, "the server holds too many requests: try again later");
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes, Relaxed);
    }
}
