//! With each library hidden in turn, a model either runs without it or the error names it and the fix.

use scull_compile::Program;
use scull_device::{Component, Libraries, Search, Vendor};
use scull_ir::{Precision, Result, Tensor, Unary};
use scull_testing::{Case, cases, compare};

use super::candidates::{convolution, linear};
use super::options;
use crate::GpuBackend;

/// Tuning asks for every library that could serve the case.
fn tune(case: &Case, backend: &GpuBackend) -> Result<()> {
    let inputs: Vec<&Tensor> = case.feeds[0].iter().collect();
    let outputs = Program::compile(case.graph.clone(), backend)?.start()?.tune(&inputs)?;
    for (expected, found) in scull_reference::run(&case.graph, &inputs)?.iter().zip(&outputs) {
        compare(expected, found, Precision::F32).unwrap_or_else(|error| panic!("{}: {error}", case.name));
    }
    Ok(())
}

fn without(hidden: Component) {
    let (search, vendor) = (Search::from_env().without(hidden), Libraries::shared().vendor());
    // The emulated AMD card comes with an NVIDIA driver, which would answer in HIP's place.
    let libraries = Libraries::new(if vendor == Vendor::Amd { search.without(Component::Driver) } else { search });
    let outcome = GpuBackend::with_libraries(&libraries, options(Precision::F32)).and_then(|backend| {
        let mut all = vec![convolution(8, 16, 1), linear(20, 24, 16, Unary::Relu)];
        if matches!(hidden, Component::Cusolver | Component::Cusparse) {
            all = cases("algebra", 0);
        }
        all.iter().try_for_each(|case| tune(case, &backend))
    });
    let is_essential = matches!(hidden, Component::Driver | Component::Nvrtc | Component::Hip | Component::Hiprtc);
    if is_essential && hidden.vendor() == vendor {
        let error = outcome.unwrap_err().to_string();
        let name = if hidden == Component::Hip { "ROCm".to_owned() } else { format!("{hidden} is not available") };
        assert!(error.contains(&name) && error.contains("install"), "{error}");
    } else {
        outcome.unwrap();
    }
}

macro_rules! hidden {
    ($($name:ident: $component:ident,)*) => {
        $(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                without(Component::$component);
            }
        )*
    };
}

hidden! {
    driver: Driver,
    nvrtc: Nvrtc,
    cublaslt: CublasLt,
    cudnn: Cudnn,
    cusolver: Cusolver,
    cusparse: Cusparse,
    hip: Hip,
    hiprtc: Hiprtc,
    miopen: Miopen,
}
