//! What the planner knows of a task.

use scull_compile::schedule::View;
use scull_ir::{DType, Sizes};

use super::Task;

/// A task with the buffers it touches. Most steps make one.
pub(crate) struct Job {
    pub step: usize,
    pub task: Box<dyn Task>,
    pub reads: Vec<Access>,
    pub write: Access,
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub buffer: usize,
    /// Set if the job sees the whole buffer as images, of which it touches some or all channels.
    pub grid: Option<Grid>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Grid {
    pub images: usize,
    pub height: usize,
    pub line_bytes: usize,
}

impl Grid {
    pub fn bytes(self) -> usize {
        self.images * self.height * self.line_bytes
    }
}

impl Access {
    /// Images are f32, or bf16 for a job that takes what a matrix unit stores.
    pub fn new(view: &View, sizes: &Sizes, buffer_bytes: &[usize], takes_narrow: bool) -> Self {
        let is_image = view.dtype == DType::F32 || (takes_narrow && view.dtype == DType::BF16);
        let grid = || {
            let [images, height, width, channels] = <[_; 4]>::try_from(&view.shape[..]).ok()?.map(|n| sizes.size(n));
            let pitch = view.row_stride.filter(|_| is_image && !view.is_empty(sizes))?;
            let line_bytes = width.checked_mul(sizes.size(pitch))?.checked_mul(view.dtype.size())?;
            let covers = line_bytes.checked_mul(images * height)? == buffer_bytes[view.buffer.0];
            (covers && sizes.size(view.offset) + channels <= sizes.size(pitch)).then_some(Grid {
                images,
                height,
                line_bytes,
            })
        };
        Self { buffer: view.buffer.0, grid: grid() }
    }
}
