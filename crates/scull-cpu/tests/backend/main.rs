//! Checks the CPU backend against the reference interpreter, on every instruction set that this CPU has.

mod bands;
mod batches;
mod bf16;
mod digits;
mod functions;
mod network;
mod products;
mod recurrent;
mod running;

use scull_compile::{Execution, Program};
use scull_cpu::{CpuBackend, CpuOptions, Guard, InstructionSet, Target};
use scull_ir::{Graph, Precision};

fn options(threads: usize) -> CpuOptions {
    CpuOptions { threads: Some(threads), precision: Precision::F32 }
}

fn backend(set: InstructionSet, threads: usize) -> CpuBackend {
    CpuBackend::for_target(options(threads), set.into()).unwrap()
}

fn guarded(set: InstructionSet, threads: usize, guard: Guard) -> CpuBackend {
    CpuBackend::for_target(options(threads), Target { guard: Some(guard), ..set.into() }).unwrap()
}

fn start(graph: &Graph, backend: &CpuBackend) -> Execution {
    Program::compile(graph.clone(), backend).unwrap().start().unwrap()
}

fn check_family(family: &str, may_fall_back: &[&str]) {
    let check =
        |seed, backend| scull_testing::check_family(family, seed..seed + 1, &backend, Precision::F32, may_fall_back);
    for set in InstructionSet::available() {
        check(0, guarded(set, 1, Guard::End));
        check(1, backend(set, 3));
    }
    check(2, guarded(InstructionSet::available().last().unwrap(), 2, Guard::Start));
}

#[test]
fn many_random_graphs() {
    scull_testing::check_random_graphs(2..8, &CpuBackend::new(options(1)).unwrap(), Precision::F32);
}

macro_rules! families {
    ($($family:ident $may_fall_back:expr,)*) => {
        $(#[test]
        fn $family() {
            check_family(stringify!($family), &$may_fall_back);
        })*

        #[test]
        fn every_family_is_checked() {
            assert_eq!(scull_testing::FAMILIES, [$(stringify!($family)),*]);
        }
    };
}

families! {
    conv [],
    depthwise [],
    conv_transpose ["constant weights"],
    matmul [],
    attention [],
    norm [],
    softmax [],
    pool ["for i", "for u"],
    resize ["for i", "for u"],
    reduce [],
    elementwise [],
    movement [],
    order [],
    sequence [],
    boxes [],
    pictures [],
    algebra [],
    quantized [],
    epilogues [],
    blocks [],
    control [],
    empty [],
    f64 ["for f64"],
    random [],
    exact [],
    outliers [],
}
