//! The Paddle importers.

use std::path::PathBuf;

use crate::files::{Content, Folder};

#[expect(dead_code)]
pub enum Parameters<'a> {
    Combined(&'a Content),
    Separate(&'a Folder),
    Missing(Option<PathBuf>),
}

pub mod legacy {
    use scull_ir::{Broadcasting, Graph, Result, bail};

    pub fn import(_: &[u8], _: &super::Parameters, _: Broadcasting) -> Result<Graph> {
        bail!(Unsupported, "Paddle models are not supported")
    }

    pub fn operator_names() -> Vec<&'static str> {
        Vec::new()
    }
}
pub use legacy as pir;
