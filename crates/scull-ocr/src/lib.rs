//! Reads the text of pictures and PDFs with PP-OCR models, and gives what PaddleOCR's pipeline does.
//!
//! ```no_run
//! use scull_ocr::{Models, Reader, Settings, Source};
//!
//! let reader = Reader::new(&Models::default(), &scull::Options::new())?;
//! for page in reader.read(vec![Source::Path("scans".into())], &Settings::default())? {
//!     println!("{}", page?.text());
//! }
//! # Ok::<(), scull::Error>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod boxes;
mod detect;
mod gate;
mod geometry;
mod input;
mod orient;
mod package;
mod page;
mod pages;
mod picture;
mod reader;
mod recognise;
mod settings;

pub use input::{MAX_FILE_BYTES, Source};
pub use page::{Line, Page, Times};
pub use pages::Pages;
pub use picture::Picture;
pub use reader::Reader;
pub use settings::{LimitType, Models, Settings};
