//! Flat memory without Python, in a process of its own. `scripts/soak.py` has the other checks.
#![cfg(target_os = "linux")]

use std::path::PathBuf;

use scull::{Model, Options, Tensor};

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// Takes minutes on a CPU. `SCULL_TEST_DEVICE=gpu` runs it on a GPU.
#[test]
#[ignore = "needs the PP-OCRv4 models in SCULL_TEST_MODELS"]
fn ten_thousand_ocr_shapes_stay_within_a_tenth_of_the_largest() {
    let folder = PathBuf::from(std::env::var_os("SCULL_TEST_MODELS").expect("SCULL_TEST_MODELS is set"));
    let device = std::env::var("SCULL_TEST_DEVICE").unwrap_or("cpu".into()).parse().unwrap();
    let options = Options::new().device(device).threads(2);
    let [detector, reader] =
        ["ppocrv4-det", "ppocrv4-rec"].map(|name| Model::load(folder.join(name), &options).unwrap());
    let pixels = vec![1f32; 3 * 640 * 640];
    // The level with a call's input and results still held.
    let run = |model: &Model, shape: [usize; 4]| {
        let image = Tensor::new(&shape, &pixels[..shape.iter().product()]).unwrap();
        let _results = model.run(&[("x", &image)]).unwrap();
        resident_kib()
    };
    let level = run(&reader, [6, 3, 48, 640]).max(run(&detector, [1, 3, 640, 640]));
    let (mut random, mut highest) = (fastrand::Rng::with_seed(0), 0);
    for _ in 0..5000 {
        highest = highest.max(run(&detector, [1, 3, 32 * random.usize(1..=20), 32 * random.usize(1..=20)]));
        highest = highest.max(run(&reader, [random.usize(1..=6), 3, 48, random.usize(16..=640)]));
    }
    println!("from {} to at most {} MiB", level >> 10, highest >> 10);
    assert!(highest <= level + level / 10);
}
