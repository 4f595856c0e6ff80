//! Imports a model of any format, compiles it, and runs it once. A Paddle model's parameters follow a marker.

#![no_main]

use std::sync::LazyLock;

use scull_compile::Program;
use scull_cpu::{CpuBackend, CpuOptions};
use scull_import::Source;
use scull_ir::{Broadcasting, Precision, Result, Tensor};

const MARKER: &[u8] = b"\0parameters\0";

static CPU: LazyLock<CpuBackend> =
    LazyLock::new(|| CpuBackend::new(CpuOptions { threads: Some(1), precision: Precision::F32 }).unwrap());

fn run(bytes: &[u8]) -> Result<()> {
    let (graph, params) = match bytes.windows(MARKER.len()).position(|window| window == MARKER) {
        Some(at) => (&bytes[..at], Some(bytes[at + MARKER.len()..].to_vec().into())),
        None => (bytes, None),
    };
    let broadcasting = [Broadcasting::AssumeEqual, Broadcasting::Exact][bytes.len() % 2];
    let graph = Source::from_bytes(graph.to_vec().into(), params)?.import(broadcasting)?;
    graph.verify().expect("an imported graph is valid");
    let zeros = graph.inputs.iter().map(|port| {
        let shape: Vec<usize> = graph[port.value].shape.iter().map(|size| size.size().unwrap_or(3)).collect();
        Tensor::zeros(graph[port.value].dtype, &shape)
    });
    let inputs = zeros.collect::<Result<Vec<_>>>()?;
    Program::compile(graph, &*CPU)?.start()?.run(&inputs.iter().collect::<Vec<_>>()).map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(run(bytes)));
