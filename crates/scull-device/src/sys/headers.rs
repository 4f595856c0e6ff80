//! Has a C++ compiler check every constant, signature and layout against the headers beside the libraries in use.

use std::ffi::c_void;
use std::fmt::Write;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use super::cublas::{AlgorithmData, HeuristicResult};
use super::cuda::{AttributeValue, Launch, LaunchAttribute};
use super::hip::{PointerAttributes, Properties};
use super::{Handle, cublas, cuda, cudnn, nvrtc};
use crate::{Libraries, TensorMap};

/// How a value is passed: its size, and how many pointers lead to what. `target` is 0 for an opaque type.
#[derive(Clone, Copy)]
pub struct Shape {
    bytes: usize,
    pointers: usize,
    target: usize,
}

pub trait Abi {
    const SHAPE: Shape;
}

macro_rules! plain {
    ($($type:ty),*) => {
        $(impl Abi for $type {
            const SHAPE: Shape = Shape { bytes: size_of::<Self>(), pointers: 0, target: size_of::<Self>() };
        })*
    };
}

plain!((), i8, u8, i32, u32, f32, i64, u64, usize, TensorMap, Launch, AlgorithmData, HeuristicResult);
plain!(AttributeValue, PointerAttributes, Properties);

impl Abi for c_void {
    const SHAPE: Shape = <()>::SHAPE;
}

impl Abi for Handle {
    const SHAPE: Shape = <*mut c_void>::SHAPE;
}

impl<T: Abi> Abi for *mut T {
    const SHAPE: Shape = Shape { bytes: size_of::<Self>(), pointers: T::SHAPE.pointers + 1, target: T::SHAPE.target };
}

impl<T: Abi> Abi for *const T {
    const SHAPE: Shape = <*mut T>::SHAPE;
}

const PRELUDE: &str = r"
#include <cstddef>
#include <tuple>
#include <type_traits>
#include <cuda.h>
#include <nvrtc.h>
#include <cublasLt.h>
#include <cudnn.h>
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

fn layouts() -> Vec<(&'static str, usize)> {
    vec![
        ("sizeof(CUlaunchAttribute)", size_of::<LaunchAttribute>()),
        ("alignof(CUlaunchAttribute)", align_of::<LaunchAttribute>()),
        ("offsetof(CUlaunchAttribute, value.clusterDim.x)", offset_of!(LaunchAttribute, value)),
        ("offsetof(CUlaunchAttribute, value.clusterDim.z)", offset_of!(LaunchAttribute, value) + 8),
        (
            "offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed)",
            offset_of!(LaunchAttribute, value),
        ),
        ("offsetof(CUlaunchConfig, gridDimX)", offset_of!(Launch, grid)),
        ("offsetof(CUlaunchConfig, blockDimX)", offset_of!(Launch, block)),
        ("offsetof(CUlaunchConfig, sharedMemBytes)", offset_of!(Launch, shared_bytes)),
        ("offsetof(CUlaunchConfig, hStream)", offset_of!(Launch, stream)),
        ("offsetof(CUlaunchConfig, attrs)", offset_of!(Launch, attributes)),
        ("offsetof(CUlaunchConfig, numAttrs)", offset_of!(Launch, attribute_count)),
        ("(alignof(CUtensorMap) < 128 ? 128 : alignof(CUtensorMap))", align_of::<TensorMap>()),
        ("offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize)", offset_of!(HeuristicResult, workspace_bytes)),
        ("offsetof(cublasLtMatmulHeuristicResult_t, state)", offset_of!(HeuristicResult, status)),
    ]
}

fn assertions() -> String {
    let mut claims: Vec<_> = layouts().into_iter().map(|(what, value)| format!("{what} == {value}")).collect();
    for (name, value) in [cuda::CONSTANTS, cublas::CONSTANTS, cudnn::CONSTANTS].concat() {
        claims.push(format!("{name} == {value}"));
    }
    for (name, shapes) in [cuda::SIGNATURES, nvrtc::SIGNATURES, cublas::SIGNATURES, cudnn::SIGNATURES].concat() {
        claims.push(format!("std::tuple_size_v<PARTS({name})> == {}", shapes.len()));
        for (index, Shape { bytes, pointers, target }) in shapes.iter().enumerate() {
            let part = format!("<PART({name}, {index})>");
            claims.push(format!("bytes{part} == {bytes} && pointers{part} == {pointers}"));
            claims.extend((*target != 0).then(|| format!("target{part} == {target}")));
        }
    }
    claims.iter().fold(PRELUDE.to_owned(), |mut source, claim| {
        writeln!(source, "static_assert({claim});").unwrap();
        source
    })
}

#[test]
#[ignore = "needs g++, and NVIDIA's headers beside NVRTC, cuBLASLt and cuDNN"]
fn declarations_match_the_headers() {
    let libraries = Libraries::shared();
    let files = [
        &libraries.cudnn().unwrap().path,
        &libraries.compiler(crate::Component::Nvrtc).unwrap().path,
        &libraries.cublas().unwrap().path,
    ]
    .map(|library| library.parent().and_then(Path::parent).unwrap().join("include"));
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("check.cpp");
    std::fs::write(&source, assertions()).unwrap();
    let mut compiler = Command::new("g++");
    for include in files {
        compiler.arg("-I").arg(include);
    }
    let output = compiler.args(["-std=c++17", "-fsyntax-only", "-w"]).arg(&source).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
