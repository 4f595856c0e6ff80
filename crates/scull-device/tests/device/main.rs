//! Tests marked `ignore` need NVIDIA's libraries or a GPU, and fail without them.

mod compiling;
mod gpu;
mod loading;
