//! Host memory for tensors that callers hold, which a GPU copies to and from by itself.
//!
//! The pages are the process's own, and only registered with the driver. So a tensor outlives its GPU, and a forked child
//! has it as it has any other.

use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapOptions, MmapRaw};
use scull_device::{Device, Registration};
use scull_ir::{DType, Tensor, fork};

use crate::lock;

/// Below this a copy costs less than finding a block.
const LEAST_BYTES: usize = 32 << 10;
/// Past either bound, tensors get ordinary memory until some are dropped.
const MOST_BYTES: usize = 512 << 20;
const MOST_BLOCKS: usize = 256;
/// A block serves no tensor that is more than this many times smaller. Its last owner's are exempt while callers keep only a few,
/// or changing shapes would pin a block of every size.
const MOST_OVERSIZE: usize = 4;
const FEW_BLOCKS: usize = 8;

/// One for each GPU, while any of its models needs it.
pub struct PinnedPool {
    device: Device,
    generation: u64,
    blocks: Mutex<Vec<Block>>,
}

struct Block {
    /// First, so that it ends before the pages go.
    _registration: Registration,
    /// Idle while it has no clone, so dropping a tensor takes no lock.
    pages: Arc<MmapRaw>,
    /// After a fork, the system may give whoever writes to a page a copy that the driver does not know.
    forks: u64,
    owner: usize,
}

struct Lease {
    pages: Arc<MmapRaw>,
    bytes: usize,
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the pages hold that many initialised bytes, and no other lease has them.
        unsafe { std::slice::from_raw_parts(self.pages.as_ptr(), self.bytes) }
    }
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_ref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.pages.as_mut_ptr(), self.bytes) }
    }
}

impl Block {
    fn is_idle(&mut self) -> bool {
        Arc::get_mut(&mut self.pages).is_some()
    }
}

static POOLS: Mutex<Vec<Weak<PinnedPool>>> = Mutex::new(Vec::new());

impl PinnedPool {
    pub fn of(device: &Device) -> Arc<Self> {
        let mut pools = lock(&POOLS);
        pools.retain(|pool| pool.strong_count() > 0);
        pools.iter().filter_map(Weak::upgrade).find(|pool| pool.device == *device).unwrap_or_else(|| {
            let pool =
                Arc::new(Self { device: device.clone(), generation: fork::generation(), blocks: Mutex::default() });
            pools.push(Arc::downgrade(&pool));
            pool
        })
    }

    /// A tensor to be overwritten. `None` if it is small, or no pinned memory is to be had. `owner` is any number that stands
    /// for the caller, who gets its own blocks back first: one that took another's would make that one pin a new block.
    pub fn take(&self, owner: usize, dtype: DType, shape: &[usize]) -> Option<Tensor> {
        let bytes = Tensor::byte_size(dtype, shape).ok().filter(|bytes| (LEAST_BYTES..=MOST_BYTES).contains(bytes))?;
        let mut blocks = (self.generation == fork::generation()).then(|| lock(&self.blocks))?;
        let (forks, size) = (fork::count(), bytes.next_power_of_two());
        blocks.retain_mut(|block| block.forks == forks || !block.is_idle());
        let are_few_kept = blocks.iter_mut().map(Block::is_idle).filter(|is_idle| !is_idle).count() <= FEW_BLOCKS;
        let suits = |block: &mut Block| {
            let largest = if are_few_kept && block.owner == owner { MOST_BYTES } else { MOST_OVERSIZE * bytes };
            block.forks == forks && (bytes..=largest).contains(&block.pages.len()) && block.is_idle()
        };
        let idle = blocks.iter_mut().filter_map(|block| suits(block).then_some(block));
        let pages = match idle.min_by_key(|block| (block.owner != owner, block.pages.len())) {
            Some(block) => {
                block.owner = owner;
                block.pages.clone()
            }
            None => {
                Self::make_room(&mut blocks, size)?;
                blocks.push(self.block(size, forks, owner)?);
                blocks.last()?.pages.clone()
            }
        };
        Tensor::in_buffer(dtype, shape, Arc::new(Lease { pages, bytes })).ok()
    }

    /// Frees the oldest idle blocks, if that is enough.
    fn make_room(blocks: &mut Vec<Block>, size: usize) -> Option<()> {
        let has_room = |count: usize, bytes: usize| count < MOST_BLOCKS && bytes + size <= MOST_BYTES;
        let busy: Vec<usize> =
            blocks.iter_mut().filter_map(|block| (!block.is_idle()).then(|| block.pages.len())).collect();
        has_room(busy.len(), busy.iter().sum()).then_some(())?;
        while !has_room(blocks.len(), blocks.iter().map(|block| block.pages.len()).sum()) {
            let oldest = blocks.iter_mut().position(Block::is_idle)?;
            blocks.remove(oldest);
        }
        Some(())
    }

    fn block(&self, size: usize, forks: u64, owner: usize) -> Option<Block> {
        // No system's pages are larger than this.
        let pages = MmapRaw::from(MmapOptions::new().len(size.max(64 << 10)).map_anon().ok()?);
        // Only a hint, which makes registering quicker.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        // SAFETY: the block keeps the mapping until its registration has ended.
        let registered = unsafe { self.device.register(pages.as_mut_ptr(), pages.len()) };
        let _registration = registered.inspect_err(|error| tracing::debug!("no pinned memory: {error}")).ok()?;
        Some(Block { _registration, pages: Arc::new(pages), forks, owner })
    }

    /// Whether the GPU can reach these bytes by itself.
    pub(crate) fn holds(&self, bytes: &[u8]) -> bool {
        let is_within =
            |block: &Block| bytes.as_ptr().addr().wrapping_sub(block.pages.as_ptr().addr()) < block.pages.len();
        bytes.len() >= LEAST_BYTES
            && lock(&self.blocks).iter().any(|block| is_within(block) && block.forks == fork::count())
    }

    /// The bytes that it has pinned, in use or not.
    pub fn bytes(&self) -> usize {
        lock(&self.blocks).iter().map(|block| block.pages.len()).sum()
    }

    pub(crate) fn shrink(&self) {
        lock(&self.blocks).retain_mut(|block| !block.is_idle());
    }
}
