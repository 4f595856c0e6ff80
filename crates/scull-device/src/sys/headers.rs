//! Has a C++ compiler check every constant, signature and layout against the vendors' headers.
//!
//! NVIDIA's are taken from beside the libraries that would be loaded, so the search decides between CUDA 12 and 13.

use std::ffi::c_void;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::cublas::{AlgorithmData, HeuristicResult};
use super::cuda::{KernelNode, Launch, LaunchAttribute, Window};
use super::hip::{PointerAttributes, Properties};
use super::miopen::Listed;
use super::{Handle, cublas, cuda, cudnn, cusolver, cusparse, driver, hip, miopen, nvrtc, ptx};
use crate::search::entries;
use crate::{Component, Search, TensorMap};

/// How a value is passed: its size, and how many pointers lead to what. `target` is 0 for an opaque type.
#[derive(Clone, Copy)]
pub struct Shape {
    bytes: usize,
    pointers: usize,
    target: usize,
    /// The target is a `u64`, which may stand for a pointer to device memory.
    address: bool,
}

pub trait Abi {
    const SHAPE: Shape;
}

macro_rules! plain {
    ($($type:ty),*) => {
        $(impl Abi for $type {
            const SHAPE: Shape = Shape { bytes: size_of::<Self>(), pointers: 0, target: size_of::<Self>(), address: false };
        })*
    };
}

plain!((), i8, u8, i32, u32, f32, i64, usize, TensorMap, KernelNode, Launch, AlgorithmData, HeuristicResult);
plain!(PointerAttributes, Properties, Listed);

impl Abi for u64 {
    const SHAPE: Shape = Shape { address: true, ..i64::SHAPE };
}

impl Abi for c_void {
    const SHAPE: Shape = <()>::SHAPE;
}

impl Abi for Handle {
    const SHAPE: Shape = <*mut c_void>::SHAPE;
}

impl<T: Abi> Abi for *mut T {
    const SHAPE: Shape = Shape { bytes: size_of::<Self>(), pointers: T::SHAPE.pointers + 1, ..T::SHAPE };
}

impl<T: Abi> Abi for *const T {
    const SHAPE: Shape = <*mut T>::SHAPE;
}

const PRELUDE: &str = r"
#include <cstddef>
#include <tuple>
#include <type_traits>
template <class T, class = void> constexpr size_t bytes = 0;
template <class T> constexpr size_t bytes<T, std::enable_if_t<!std::is_void_v<T> && sizeof(T) != 0>> = sizeof(T);
template <class T> constexpr size_t pointers = 0;
template <class T> constexpr size_t pointers<T*> = 1 + pointers<std::remove_cv_t<T>>;
template <class T> constexpr size_t target = bytes<T>;
template <class T> constexpr size_t target<T*> = target<std::remove_cv_t<T>>;
template <class R, class... A> std::tuple<R, A...>* parts(R (*)(A...));
#define PARTS(f) std::remove_pointer_t<decltype(parts(&f))>
#define PART(f, i) std::tuple_element_t<i, PARTS(f)>
";

fn equal(pairs: &[(&str, usize)]) -> Vec<String> {
    pairs.iter().map(|(what, value)| format!("{what} == {value}")).collect()
}

fn constants(lists: &[&[(&str, i32)]]) -> Vec<String> {
    lists.concat().iter().map(|(name, value)| format!("{name} == {value}")).collect()
}

/// `twins` renames the functions that it lists.
fn signatures(lists: &[&[(&str, &[Shape])]], twins: &[(&str, &str)]) -> Vec<String> {
    let mut claims = Vec::new();
    for (declared, shapes) in lists.concat() {
        let name = twins.iter().find(|(name, _)| *name == declared).map_or(declared, |(_, twin)| twin);
        claims.push(format!("std::tuple_size_v<PARTS({name})> == {}", shapes.len()));
        for (index, Shape { bytes, pointers, target, address }) in shapes.iter().enumerate() {
            let part = format!("<PART({name}, {index})>");
            let exact = format!("pointers{part} == {pointers} && ({target} == 0 || target{part} == {target})");
            claims.push(format!(
                "bytes{part} == {bytes} && (({exact}) || ({address} && pointers{part} == {pointers} + 1))"
            ));
        }
    }
    claims
}

fn check(folders: &[PathBuf], headers: &[&str], claims: &[Vec<String>]) {
    let includes = headers.iter().map(|header| format!("#include <{header}>\n"));
    let assertions = claims.iter().flatten().map(|claim| format!("static_assert({claim});\n"));
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("check.cpp");
    std::fs::write(&source, String::from_iter(includes.chain([PRELUDE.to_owned()]).chain(assertions))).unwrap();
    let mut compiler = Command::new("g++");
    for include in folders {
        compiler.arg("-I").arg(include);
    }
    // The second definition leaves out overloads that only C++ has.
    compiler.args(["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", "-std=c++17", "-fsyntax-only", "-w"]);
    let output = compiler.arg(&source).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// The header folders beside the libraries, and a claim that they are of the libraries' CUDA major.
fn nvidia(components: &[Component]) -> (Vec<PathBuf>, Vec<String>) {
    let search = Search::from_env();
    let (major, mut folders) = (search.majors(None)[0], Vec::new());
    for &component in components {
        let file = search.candidates(component, major).into_iter().find(|file| file.path.is_file());
        let package =
            file.unwrap_or_else(|| panic!("{component} is absent")).path.ancestors().nth(2).unwrap().to_owned();
        folders.push(package.join("include"));
        // CUDA 12 spreads its headers over several pip packages.
        folders.extend(entries(package.parent().unwrap(), "cuda_").iter().map(|other| other.join("include")));
    }
    (folders, vec![format!("CUDA_VERSION / 1000 == {major}")])
}

fn rocm() -> [PathBuf; 1] {
    [Path::new(&std::env::var_os("ROCM_PATH").unwrap_or("/opt/rocm".into())).join("include")]
}

#[test]
#[ignore = "needs g++, and NVIDIA's headers beside NVRTC"]
fn driver_and_compiler_declarations_match_the_headers() {
    let value = offset_of!(LaunchAttribute, value);
    let layouts = equal(&[
        ("sizeof(CUlaunchAttribute)", size_of::<LaunchAttribute>()),
        ("alignof(CUlaunchAttribute)", align_of::<LaunchAttribute>()),
        ("offsetof(CUlaunchAttribute, value.clusterDim.x)", value),
        ("offsetof(CUlaunchAttribute, value.clusterDim.z)", value + 8),
        ("offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed)", value),
        ("offsetof(CUlaunchAttribute, value.accessPolicyWindow)", value),
        ("sizeof(CUlaunchAttributeValue)", size_of::<Window>()),
        ("offsetof(CUaccessPolicyWindow, base_ptr)", offset_of!(Window, address)),
        ("offsetof(CUaccessPolicyWindow, num_bytes)", offset_of!(Window, bytes)),
        ("offsetof(CUaccessPolicyWindow, hitRatio)", offset_of!(Window, hit_ratio)),
        ("offsetof(CUaccessPolicyWindow, hitProp)", offset_of!(Window, hit)),
        ("offsetof(CUaccessPolicyWindow, missProp)", offset_of!(Window, miss)),
        ("sizeof(CUDA_KERNEL_NODE_PARAMS_v2)", size_of::<KernelNode>()),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, sharedMemBytes)", offset_of!(KernelNode, shared_bytes)),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, kernelParams)", offset_of!(KernelNode, arguments)),
        ("offsetof(CUlaunchConfig, gridDimX)", offset_of!(Launch, grid)),
        ("offsetof(CUlaunchConfig, blockDimX)", offset_of!(Launch, block)),
        ("offsetof(CUlaunchConfig, sharedMemBytes)", offset_of!(Launch, shared_bytes)),
        ("offsetof(CUlaunchConfig, hStream)", offset_of!(Launch, stream)),
        ("offsetof(CUlaunchConfig, attrs)", offset_of!(Launch, attributes)),
        ("offsetof(CUlaunchConfig, numAttrs)", offset_of!(Launch, attribute_count)),
        ("(alignof(CUtensorMap) < 128 ? 128 : alignof(CUtensorMap))", align_of::<TensorMap>()),
    ]);
    let (folders, major) = nvidia(&[Component::Nvrtc]);
    let functions = signatures(&[driver::SIGNATURES, cuda::SIGNATURES, nvrtc::SIGNATURES, ptx::SIGNATURES], &[]);
    check(&folders, &["cuda.h", "nvrtc.h"], &[major, layouts, constants(&[cuda::CONSTANTS]), functions]);
}

#[test]
#[ignore = "needs g++, and NVIDIA's headers beside NVRTC, cuBLASLt and cuDNN"]
fn blas_and_dnn_declarations_match_the_headers() {
    let layouts = equal(&[
        ("offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize)", offset_of!(HeuristicResult, workspace_bytes)),
        ("offsetof(cublasLtMatmulHeuristicResult_t, state)", offset_of!(HeuristicResult, status)),
    ]);
    let (folders, major) = nvidia(&[Component::Nvrtc, Component::CublasLt, Component::Cudnn]);
    let values = constants(&[cublas::CONSTANTS, cudnn::CONSTANTS]);
    let functions = signatures(&[cublas::SIGNATURES, cudnn::SIGNATURES], &[]);
    check(&folders, &["cuda.h", "cublasLt.h", "cudnn.h"], &[major, layouts, values, functions]);
}

#[test]
#[ignore = "needs g++, and NVIDIA's headers beside NVRTC, cuBLASLt, cuSOLVER and cuSPARSE"]
fn solver_and_sparse_declarations_match_the_headers() {
    let (folders, major) = nvidia(&[Component::Nvrtc, Component::CublasLt, Component::Cusolver, Component::Cusparse]);
    let statuses = equal(&Vec::from_iter(cusolver::STATUSES.into_iter().zip(0..)));
    let values = constants(&[cusolver::CONSTANTS, cusparse::CONSTANTS]);
    let functions = signatures(&[cusolver::SIGNATURES, cusparse::SIGNATURES], &[]);
    check(&folders, &["cuda.h", "cusolverDn.h", "cusparse.h"], &[major, statuses, values, functions]);
}

#[test]
#[ignore = "needs g++, and the headers of HIP and MIOpen under ROCM_PATH"]
fn amd_declarations_match_the_headers() {
    let layouts = equal(&[
        ("offsetof(hipDeviceProp_tR0600, gcnArchName)", offset_of!(Properties, architecture)),
        (
            "offsetof(hipDeviceProp_tR0600, gcnArchName) + sizeof(hipDeviceProp_tR0600::gcnArchName)",
            offset_of!(Properties, after),
        ),
        ("offsetof(hipPointerAttribute_t, type)", offset_of!(PointerAttributes, kind)),
        ("offsetof(hipPointerAttribute_t, device)", offset_of!(PointerAttributes, device)),
        ("offsetof(hipPointerAttribute_t, isManaged)", offset_of!(PointerAttributes, is_managed)),
        ("offsetof(miopenConvSolution_t, workspace_size)", offset_of!(Listed, workspace_bytes)),
        ("offsetof(miopenConvSolution_t, solution_id)", offset_of!(Listed, id)),
    ]);
    // Those of CUDA's constants that reach HIP too.
    let shared = [
        ("hipErrorInvalidValue", cuda::CUDA_ERROR_INVALID_VALUE),
        ("hipErrorOutOfMemory", cuda::CUDA_ERROR_OUT_OF_MEMORY),
        ("hipErrorNoDevice", cuda::CUDA_ERROR_NO_DEVICE),
        ("hipErrorInvalidDevice", cuda::CUDA_ERROR_INVALID_DEVICE),
        ("hipErrorInvalidContext", cuda::CUDA_ERROR_INVALID_CONTEXT),
        ("hipErrorNotFound", cuda::CUDA_ERROR_NOT_FOUND),
        ("hipErrorNotReady", cuda::CUDA_ERROR_NOT_READY),
        ("hipStreamNonBlocking", cuda::CU_STREAM_NON_BLOCKING),
        ("hipStreamCaptureModeThreadLocal", cuda::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        ("hipStreamCaptureStatusNone", cuda::CU_STREAM_CAPTURE_STATUS_NONE),
        ("hipEventDefault", cuda::CU_EVENT_DEFAULT),
        ("hipEventDisableTiming", cuda::CU_EVENT_DISABLE_TIMING),
        ("hipHostMallocPortable", cuda::CU_MEMHOSTALLOC_PORTABLE),
        ("hipHostRegisterPortable", cuda::CU_MEMHOSTREGISTER_PORTABLE),
        ("hipMemAttachGlobal", cuda::CU_MEM_ATTACH_GLOBAL),
    ];
    let values = constants(&[&shared, hip::CONSTANTS, miopen::CONSTANTS]);
    let tables = [driver::SIGNATURES, nvrtc::SIGNATURES, hip::SIGNATURES, miopen::SIGNATURES];
    let functions = signatures(&tables, &[driver::TWINS, nvrtc::TWINS].concat());
    check(&rocm(), &["hip/hip_runtime_api.h", "hip/hiprtc.h", "miopen/miopen.h"], &[layouts, values, functions]);
}
