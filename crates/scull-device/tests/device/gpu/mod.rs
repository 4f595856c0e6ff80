//! Results on a real GPU against plain loops. Each test runs all its cases before it fails.

mod algebra;
mod blas;
mod dnn;
mod driver;
mod guest;

use half::{bf16, f16};
use scull_device::{Device, DeviceBuffer, Element, Libraries, Priority, Stream};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const WORKSPACE_BYTES: usize = 64 << 20;

fn stream() -> Stream {
    Device::open(&Libraries::shared(), 0).unwrap().stream(Priority::Normal).unwrap()
}

/// The elements that this GPU has arithmetic for.
fn elements(stream: &Stream) -> &'static [Element] {
    let all = &[Element::F16, Element::F32, Element::F64, Element::Tf32, Element::Bf16];
    if stream.device().info().compute_capability >= (8, 0) { all } else { &all[..3] }
}

/// Numbers on the host and, as one element type, on the device.
struct Data {
    element: Element,
    values: Vec<f64>,
    buffer: DeviceBuffer,
}

impl Data {
    /// Eighths from -1 to 1, which every element type holds exactly.
    fn random(stream: &Stream, element: Element, count: usize, seed: u64) -> Outcome<Self> {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self::new(stream, element, (0..count).map(|_| f64::from(rng.i8(-8..=8)) / 8.0).collect())
    }

    fn new(stream: &Stream, element: Element, values: Vec<f64>) -> Outcome<Self> {
        let encode = |&value: &f64| match element {
            Element::Byte => unreachable!("the libraries take floats"),
            Element::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            Element::Bf16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            Element::Tf32 | Element::F32 => (value as f32).to_le_bytes().to_vec(),
            Element::F64 => value.to_le_bytes().to_vec(),
        };
        let bytes: Vec<_> = values.iter().flat_map(encode).collect();
        let buffer = stream.device().alloc(bytes.len())?;
        buffer.write(stream, 0, &bytes)?;
        Ok(Self { element, values, buffer })
    }

    fn address(&self) -> u64 {
        self.buffer.address()
    }

    /// What the device holds once the stream has caught up.
    fn read(&self, stream: &Stream) -> Outcome<Vec<f64>> {
        let mut bytes = vec![0; self.buffer.bytes()];
        self.buffer.read(stream, 0, &mut bytes)?;
        let found = bytes.chunks(self.element.bytes()).map(|bytes| match self.element {
            Element::Byte => unreachable!("the libraries take floats"),
            Element::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
            Element::Bf16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
            Element::Tf32 | Element::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
            Element::F64 => f64::from_le_bytes(bytes.try_into().unwrap()),
        });
        Ok(found.collect())
    }

    /// Runs `queue` directly and then as a graph, each time over NaNs, and compares what it writes here.
    fn check(&self, stream: &Stream, expected: &[f64], tolerance: f64, queue: &dyn Fn() -> Outcome) -> Outcome {
        for captured in [false, true] {
            let graph = captured.then(|| stream.capture(queue)).transpose().map_err(|e| format!("capturing: {e}"))?;
            // SAFETY: the ranges are this buffer's, and everything outlives the wait below.
            unsafe {
                stream.fill(self.address(), 0xff, self.buffer.bytes())?;
                match &graph {
                    Some(graph) => graph.launch(stream)?,
                    None => queue()?,
                }
            }
            let found = self.read(stream)?.into_iter();
            let allowed = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let pairs = found.zip(expected).enumerate();
            let wrong: Vec<_> = pairs.filter(|(_, (a, b))| a.is_nan() || (a - *b).abs() > allowed).collect();
            if !wrong.is_empty() {
                let (count, first) = (wrong.len(), &wrong[..wrong.len().min(4)]);
                let total = expected.len();
                return Err(format!(
                    "captured {captured}: {count} of {total} wrong, (index, (found, expected)) {first:?}"
                )
                .into());
            }
        }
        Ok(())
    }
}

/// As a share of the largest result. Sums of the inputs are exact, which leaves one unit in the output's last place,
/// or for f32 the rounding inside Winograd and FFT engines.
fn tolerance(element: Element) -> f64 {
    match element {
        Element::Byte => 0.0,
        Element::F16 | Element::Tf32 => 1.0 / 1024.0,
        Element::Bf16 => 1.0 / 128.0,
        Element::F32 => 1e-5,
        Element::F64 => 1e-12,
    }
}

fn assert_all<T: std::fmt::Debug>(cases: impl IntoIterator<Item = T>, run: impl Fn(&T) -> Outcome) {
    let failures: Vec<_> =
        cases.into_iter().filter_map(|case| run(&case).err().map(|error| format!("{case:?}\n    {error}"))).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
