//! Reads the classes of `scull._processing`.

use pyo3::prelude::*;
use scull::{Options, Preparation, Reduction, Selector};

#[derive(FromPyObject)]
pub struct Processing(Vec<(Key, Prepared)>, Vec<(Key, Reduced)>, Option<Vec<String>>);

#[derive(FromPyObject)]
enum Key {
    Name(String),
    Index(usize),
}

#[derive(FromPyObject)]
struct Prepared {
    size: Option<[usize; 2]>,
    size_per_run: bool,
    channels: Option<Vec<usize>>,
    mean: Vec<f32>,
    std: Vec<f32>,
    crop: bool,
    pad: bool,
}

#[derive(FromPyObject)]
enum Reduced {
    Threshold { value: f32 },
    ArgMax { axis: isize },
    TopK { k: usize },
}

impl From<Key> for Selector {
    fn from(key: Key) -> Self {
        match key {
            Key::Name(name) => Self::Name(name),
            Key::Index(index) => Self::Index(index),
        }
    }
}

impl From<Prepared> for Preparation {
    fn from(Prepared { size, size_per_run, channels, mean, std, crop, pad }: Prepared) -> Self {
        let mut preparation = channels.as_deref().into_iter().fold(Self::new().normalize(&mean, &std), Self::channels);
        if let Some([height, width]) = size {
            preparation = preparation.size(height, width);
        } else if size_per_run {
            preparation = preparation.size_per_run();
        }
        match (crop, pad) {
            (true, true) => preparation.crop_and_pad(),
            (true, false) => preparation.crop(),
            (false, _) => preparation,
        }
    }
}

impl Processing {
    pub fn added_to(self, options: Options) -> Options {
        let options = self.2.into_iter().fold(options, Options::outputs);
        let options = self.0.into_iter().fold(options, |options, (input, steps)| options.prepare(input, steps.into()));
        self.1.into_iter().fold(options, |options, (output, reduced)| match reduced {
            Reduced::Threshold { value } => options.reduce(output, Reduction::Threshold(value)),
            Reduced::ArgMax { axis } => options.reduce(output, Reduction::ArgMax(axis)),
            Reduced::TopK { k } => options.reduce(output, Reduction::TopK(k)),
        })
    }
}
