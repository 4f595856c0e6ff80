//! Finding libraries, among stand-ins.

use std::fs;
use std::path::Path;

use scull_device::{Compiler, Component, Device, Error, Libraries, Origin, Search, Version};

use crate::stand_ins::*;

#[test]
fn a_missing_library_is_one_line_with_the_file_the_places_and_the_fix() {
    let (_root, [empty]) = folders();
    let libraries = Libraries::new(Search::only([empty.clone()]));
    let expected = [
        ("libcuda.so.1", "install NVIDIA's driver"),
        ("libnvrtc.so.13", "pip install 'nvidia-cuda-nvrtc==13.*'"),
        ("libcublasLt.so.13", "FLAGS_cuda_dir"),
        ("libcudnn.so.9", "pip install nvidia-cudnn-cu13"),
        ("libcusolver.so.12", "pip install 'nvidia-cusolver==12.*'"),
        ("libcusparse.so.12", "pip install 'nvidia-cusparse==12.*'"),
        ("libamdhip64.so.7", "install ROCm"),
        ("libhiprtc.so.7", "FLAGS_rocm_dir"),
        ("libMIOpen.so.1", "install ROCm"),
    ];
    let report = libraries.report();
    assert_eq!(report.libraries.len(), expected.len());
    for (library, (file, fix)) in report.libraries.iter().zip(expected) {
        let error = library.error.as_ref().unwrap();
        assert!([file, fix, empty.to_str().unwrap()].iter().all(|part| error.contains(part)), "{error}");
        assert!(!error.contains('\n'));
        assert_eq!((library.tried[0].origin, Path::new(&library.tried[0].path)), (Origin::Given, &*empty.join(file)));
    }
    assert_eq!(report.gpu_error, Some(Device::open(&libraries, 0).unwrap_err().to_string()));
    let error = Compiler::with_cache(&libraries, None).compile("", "sm_90", &[]).unwrap_err();
    assert!(matches!(error, Error::Unavailable { component: Component::Nvrtc, .. }));
}

#[test]
fn unusable_copies_are_passed_over_with_their_reasons() {
    let (_root, all) = folders();
    let [junk, old, partial, good] = &all;
    fs::write(junk.join("libnvrtc.so.13"), "not a library").unwrap();
    build(&old.join("libnvrtc.so.13"), "", "");
    nvrtc(partial, 13);
    fs::remove_file(partial.join("libnvrtc-builtins.so.13.4")).unwrap();
    nvrtc(good, 13);

    let report = Libraries::new(Search::only(all.clone())).report().libraries.remove(1);
    assert_eq!((report.version, report.error), (Some(Version::new(13, 4, 0)), None));
    let problems: Vec<_> = report.tried.into_iter().map(|attempt| attempt.problem).collect();
    assert!(problems[0].is_some() && problems[3].is_none(), "{problems:?}");
    assert!(problems[1].as_ref().unwrap().contains("lacks nvrtc"), "{problems:?}");
    assert!(problems[2].as_ref().unwrap().contains("libnvrtc-builtins.so.13.4"), "{problems:?}");

    let hidden = Libraries::new(Search::only(all).without(Component::Nvrtc)).version(Component::Nvrtc);
    assert!(hidden.unwrap_err().to_string().starts_with("NVRTC is not available: it is switched off"));
}

#[test]
fn all_libraries_come_from_one_major_that_the_driver_supports() {
    let (_root, [new, old]) = folders();
    driver(&new, "");
    nvrtc(&new, 13);
    nvrtc(&old, 12);
    cudnn(&new, 13, "");
    cusparse(&new, 6, "");
    build(&old.join("libcublasLt.so.12"), CUBLAS, "");
    fs::write(old.join("libcudnn.so.8"), "").unwrap();

    let libraries = Libraries::new(Search::only([new, old.clone()]));
    assert_eq!(libraries.version(Component::Driver).unwrap(), Version::new(12, 8, 0));
    assert_eq!(libraries.version(Component::Nvrtc).unwrap().major, 12);
    let error = libraries.version(Component::Cudnn).unwrap_err().to_string();
    assert!(error.contains("built for CUDA 13") && error.contains("nvidia-cudnn-cu12"), "{error}");
    let error = libraries.version(Component::Cusparse).unwrap_err().to_string();
    assert!(error.contains("built for CUDA 13") && error.contains("nvidia-cusparse-cu12"), "{error}");
    let error = Libraries::new(Search::only([old])).version(Component::Cudnn).unwrap_err().to_string();
    assert!(error.contains("has cuDNN 8, and 9 is needed"), "{error}");
}

#[test]
fn hip_and_hiprtc_come_from_one_rocm() {
    let (_root, [folder]) = folders();
    hip(&folder, 7, "");
    hiprtc(&folder, 6);
    let error = Libraries::new(Search::only([folder])).version(Component::Hiprtc).unwrap_err().to_string();
    assert!(error.contains("libhiprtc.so.7"), "{error}");
}

#[test]
fn a_library_loads_only_when_asked_for_and_hiding_it_costs_only_those_that_need_it() {
    use Component::*;
    let (_root, [folder]) = folders();
    driver(&folder, "int cuDeviceGetCount(int *count) { *count = 1; return 0; }");
    nvrtc(&folder, 12);
    build(&folder.join("libcublasLt.so.12"), CUBLAS, "");
    cudnn(&folder, 12, "");
    build(&folder.join("libcusolver.so.11"), CUSOLVER, "");
    cusparse(&folder, 5, "");
    hip(&folder, 6, "");
    hiprtc(&folder, 6);
    build(&folder.join("libMIOpen.so.1"), include_str!("../../src/sys/miopen.rs"), "");

    let search = Search::only([folder.clone()]);
    let device = Device::open(&Libraries::new(search.clone()), 0).unwrap();
    let loaded = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let ours = maps.lines().filter_map(|line| Some(line.split_once(folder.to_str()?)?.1.to_owned()));
        Vec::from_iter(std::collections::BTreeSet::from_iter(ours))
    };
    assert_eq!(loaded(), ["/libcuda.so.1"]);
    device.libraries().version(Cusparse).unwrap();
    assert_eq!(loaded(), ["/libcuda.so.1", "/libcusparse.so.12"]);

    for (hidden, dependants) in [
        (Driver, &[][..]),
        (Nvrtc, &[Cudnn]),
        (CublasLt, &[Cudnn, Cusolver]),
        (Cudnn, &[]),
        (Cusolver, &[]),
        (Cusparse, &[Cusolver]),
        (Hip, &[Miopen]),
        (Hiprtc, &[Miopen]),
        (Miopen, &[]),
    ] {
        let libraries = Libraries::new(search.clone().without(hidden));
        for component in Component::ALL {
            let error = libraries.version(component).err().map(|error| error.to_string());
            assert_eq!(error.is_some(), component == hidden || dependants.contains(&component), "{hidden}: {error:?}");
            let names_it = |error: &String| error.contains(&format!("{hidden} is not")) && error.contains("install");
            assert!(error.iter().all(names_it), "{error:?}");
        }
    }
}

/// One GPU with 300 of 400 bytes free. It refuses work outside its context, and `cuInit` fails while a context,
/// capture or graph is left over.
const STRICT_DRIVER: &str = r#"
static int retained, depth, capturing, graphs;
int cuInit(int flags) { return depth || capturing || graphs || retained ? 999 : 0; }
int cuGetErrorString(int status, const char **text) { *text = "the driver's own words"; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { retained++; *context = 7; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { retained--; return 0; }
int cuCtxGetCurrent(long *context) { *context = depth ? 7 : 8; return 0; }
int cuCtxPushCurrent_v2(long context) { depth++; return retained ? 0 : 201; }
int cuCtxPopCurrent_v2(long *context) { depth--; return 0; }
int cuMemAlloc_v2(long *address, long bytes) { return depth == 1 ? (bytes > 300 ? 2 : 0) : 201; }
int cuMemGetInfo_v2(long *free, long *total) { *free = 300; *total = 400; return 0; }
int cuStreamSynchronize(long stream) { return capturing ? 900 : 0; }
int cuStreamBeginCapture_v2(long stream, int mode) { return capturing++ ? 401 : 0; }
int cuStreamEndCapture(long stream, long *graph) { capturing--; *graph = ++graphs; return 0; }
int cuGraphDestroy(long graph) { graphs--; return 0; }
"#;

#[test]
fn failures_leave_no_context_capture_or_graph_behind() {
    let (_root, [folder]) = folders();
    driver(&folder, STRICT_DRIVER);
    let libraries = Libraries::new(Search::only([folder]));
    assert!(matches!(Device::open(&libraries, 1), Err(Error::NoSuchDevice { ordinal: 1, count: 1 })));

    let stream = Device::open(&libraries, 0).unwrap().stream(Default::default()).unwrap();
    let error = stream.device().alloc(301).unwrap_err().to_string();
    assert_eq!(error, "GPU 0 is out of memory: 301 bytes were asked for, and 300 of 400 are free");
    stream.device().alloc(100).unwrap();

    let error = stream.capture(|| stream.synchronize()).unwrap_err().to_string();
    assert!(error.starts_with("cuStreamSynchronize failed with status 900: the driver's own words"), "{error}");
    let panics = std::panic::AssertUnwindSafe(|| stream.capture::<Error>(|| panic!("inside a capture")));
    assert!(std::panic::catch_unwind(panics).is_err());
    stream.synchronize().unwrap();
    stream.capture::<Error>(|| Ok(())).unwrap();

    assert!(Device::list(&libraries).is_err(), "the stream keeps the context alive");
    drop(stream);
    assert_eq!(Device::list(&libraries).unwrap().len(), 1);
}
