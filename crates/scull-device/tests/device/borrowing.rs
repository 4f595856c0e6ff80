//! What belongs to the caller is left as it was found, shown on stand-ins that keep its state.

use scull_device::blas::Blas;
use scull_device::dnn::Dnn;
use scull_device::solver::{Operation, Problem, Solver, SolverOperands};
use scull_device::sparse::{Product, Sparse, SparseOperands};
use scull_device::{Device, Element, Error, Libraries, Priority, Search, Vendor};

use crate::stand_ins::*;

/// One GPU, whose context is 7. Stream 99 is another context's.
const DRIVER: &str = r#"
long destroyed, persisting = 4096, resets;
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 1 << 20; return 0; }
int cuDevicePrimaryCtxRetain(long *context) { *context = 7; return 0; }
int cuStreamGetCtx(long stream, long *context) { *context = stream == 99 ? 8 : 7; return 0; }
int cuStreamDestroy_v2() { destroyed++; return 0; }
int cuCtxGetLimit(long *bytes) { *bytes = persisting; return 0; }
int cuCtxSetLimit(int which, long bytes) { persisting = bytes; return 0; }
int cuCtxResetPersistingL2Cache() { resets++; return 0; }
"#;

/// A handle's state, and a function `work` that notes it and fails if told to.
fn handle(prefix: &str, work: &str) -> String {
    format!(
        "long destroyed, stream = 5, mode = 1, worked_on, worked_in, status;
        int {prefix}Destroy() {{ destroyed++; return 0; }}
        int {prefix}GetStream(long handle, long *to) {{ *to = stream; return 0; }}
        int {prefix}SetStream(long handle, long to) {{ stream = to; return 0; }}
        int {prefix}GetPointerMode(long handle, int *to) {{ *to = mode; return 0; }}
        int {prefix}SetPointerMode(long handle, int to) {{ mode = to; return 0; }}
        int {work}() {{ worked_on = stream, worked_in = mode; return status; }}"
    )
}

#[test]
fn borrowed_streams_and_handles_are_never_destroyed_and_keep_their_settings() {
    let (_root, [folder]) = folders();
    driver(&folder, DRIVER);
    nvrtc(&folder, 12);
    build(&folder.join("libcublasLt.so.12"), CUBLAS, &handle("cublasLt", "cublasLtMatmul"));
    cudnn(&folder, 12, &handle("cudnn", "cudnnBackendExecute"));
    cusparse(&folder, 5, &handle("cusparse", "cusparseSpMM"));
    build(&folder.join("libcusolver.so.11"), CUSOLVER, &handle("cusolverDn", "cusolverDnDpotrf"));
    let files = ["libcuda.so.1", "libcublasLt.so.12", "libcudnn.so.9", "libcusolver.so.11", "libcusparse.so.12"];
    let all = files.map(|file| Variables::of(&folder.join(file)));
    let (destroyed, [.., solving, multiplying]) = (|| all.each_ref().map(|library| library.get("destroyed")), &all);
    let device = Device::open(&Libraries::new(Search::only([folder])), 0).unwrap();

    // SAFETY: the stand-ins read through no handle or address.
    unsafe {
        assert!(device.borrow_stream(99).unwrap_err().to_string().contains("another device or context"));
        assert!(Solver::borrow(&device, 0).is_err_and(|error| error.to_string().contains("cuSOLVER is null")));
        let stream = device.borrow_stream(42).unwrap();
        drop((Blas::borrow(&device, 1).unwrap(), Dnn::borrow(&device, 1).unwrap()));
        let problem = Problem { operation: Operation::Cholesky, batch: 1, order: 1 };
        let solve = Solver::borrow(&device, 1).unwrap().plan(&problem).unwrap();
        let product = Product { element: Element::F32, rows: 1, depth: 1, columns: 1, nonzeros: 1 };
        let at = SparseOperands { row_offsets: 8, column_indices: 8, values: 8, dense: 8, output: 8 };
        let multiply = Sparse::borrow(&device, 1).unwrap().plan(&product, &at).unwrap();
        for status in [0, 6] {
            solving.set("status", status);
            multiplying.set("status", status);
            let solved = solve.execute(&stream, &SolverOperands { matrices: 8, results: 8, status: 8, workspace: 8 });
            assert_eq!(solved.is_err_and(|error| error.to_string().ends_with("EXECUTION_FAILED")), status != 0);
            assert_eq!(multiply.execute(&stream, 8).is_err(), status != 0);
            for library in [solving, multiplying] {
                assert_eq!(["worked_on", "stream", "mode"].map(|name| library.get(name)), [42, 5, 1]);
            }
            assert_eq!(multiplying.get("worked_in"), 0);
        }
    }
    assert_eq!(destroyed(), [0; 5]);
    drop((
        device.stream(Priority::Normal),
        Blas::new(&device),
        Dnn::new(&device),
        Solver::new(&device),
        Sparse::new(&device),
    ));
    assert_eq!(destroyed(), [1; 5]);
}

#[test]
fn the_callers_l2_limit_comes_back() {
    let (_root, [folder]) = folders();
    driver(&folder, DRIVER);
    let driver = Variables::of(&folder.join("libcuda.so.1"));
    let device = Device::open(&Libraries::new(Search::only([folder])), 0).unwrap();
    let state = || ["persisting", "resets"].map(|name| driver.get(name));
    let (large, small) = (device.set_aside_l2(1 << 30).unwrap(), device.set_aside_l2(8192).unwrap());
    assert_eq!((large.bytes(), state()), (1 << 20, [1 << 20, 0]));
    drop(large);
    assert_eq!(state(), [8192, 0]);
    drop(small);
    assert_eq!(state(), [4096, 1]);
}

/// Two GPUs, of which the caller has chosen the second.
const HIP: &str = r#"
#include <string.h>
long current = 1, last_error, allocated_on = 9;
int hipGetDeviceCount(int *count) { *count = 2; return 0; }
int hipDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int hipDeviceGetAttribute(int *value) { *value = 9; return 0; }
int hipGetDevicePropertiesR0600(char *all) { strcpy(all + 1160, "gfx942:sramecc+:xnack-"); return 0; }
int hipGetDevice(int *device) { *device = current; return 0; }
int hipSetDevice(int device) { current = device; return 0; }
int hipMalloc(long *address) { allocated_on = current; return 0; }
int hipDrvGetErrorString(int status, const char **text) { *text = "HIP's own words"; return 0; }
int hipDeviceSynchronize() { return last_error = 719; }
int hipEventQuery() { return last_error = 600; }
int hipGetLastError() { return last_error = 0; }
"#;

#[test]
fn hip_serves_where_only_amd_has_a_gpu_and_leaves_the_callers_device_and_status() {
    let (_root, [amd, nvidia]) = folders();
    driver(&amd, "");
    hip(&amd, 6, HIP);
    driver(&nvidia, DRIVER);
    assert_eq!(Libraries::new(Search::only([nvidia, amd.clone()])).vendor(), Vendor::Nvidia);

    let (hip, libraries) = (Variables::of(&amd.join("libamdhip64.so.6")), Libraries::new(Search::only([amd])));
    let device = Device::open(&libraries, 0).unwrap();
    let info = device.info();
    assert_eq!((info.vendor, &*info.architecture, info.cuda_capability()), (Vendor::Amd, "gfx942", 0));
    device.alloc(1).unwrap();
    assert_eq!((hip.get("allocated_on"), Device::current(&libraries).unwrap()), (0, Some(1)));
    let error = device.synchronize().unwrap_err().to_string();
    assert!(error.starts_with("hipDeviceSynchronize failed with status 719: HIP's own words"), "{error}");
    assert_eq!(hip.get("last_error"), 0);
    assert!(!device.event().unwrap().is_reached().unwrap());
    assert_eq!((hip.get("last_error"), hip.get("current")), (0, 1));
    assert!(matches!(Blas::new(&device), Err(Error::Unavailable { .. })) && device.set_aside_l2(1).is_err());
    assert_eq!(libraries.report().libraries.len(), 3);
}
