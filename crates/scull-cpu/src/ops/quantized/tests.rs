//! The quantised cases in both of their forms, on more seeds than the backend's own tests take.

use scull_compile::{Program, passes};
use scull_ir::Precision;

use crate::{CpuBackend, CpuOptions};

fn backend() -> CpuBackend {
    CpuBackend::new(CpuOptions { threads: Some(2), precision: Precision::F32 }).unwrap()
}

#[test]
fn integer_products_match_the_reference() {
    scull_testing::check_family("quantized", 2..10, &backend(), Precision::F32, &[]);
}

/// Checks the reference's integer products too.
#[test]
fn both_forms_mean_what_the_model_does() {
    let (backend, mut products) = (backend(), 0);
    for case in scull_testing::cases("quantized", 0) {
        let inputs: Vec<_> = case.feeds[0].iter().collect();
        let integers = passes::optimise_for(case.graph.clone(), &backend).unwrap();
        products += usize::from(integers.to_string().contains("QuantizedProduct"));
        let floats = Program::load(passes::optimise(case.graph.clone()).unwrap(), &backend).unwrap();
        assert!(floats.summary().steps.iter().all(|step| !step.contains("uantize")), "{}", case.name);
        let expected = scull_reference::run(&case.graph, &inputs).unwrap();
        for actual in [scull_reference::run(&integers, &inputs), floats.start().unwrap().run(&inputs)] {
            for (expected, actual) in expected.iter().zip(actual.unwrap()) {
                assert_eq!(scull_testing::compare(expected, &actual, Precision::F32), Ok(()), "{}", case.name);
            }
        }
    }
    assert_eq!(products, 41, "every case but the bare conversions has a product");
}
