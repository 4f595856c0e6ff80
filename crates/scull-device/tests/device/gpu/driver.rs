use scull_device::{Compiler, Element, Error, LaunchConfig, Libraries, MappedTensor, Priority, Swizzle};

use super::{Data, assert_all, stream};

const SOURCE: &str = r#"
struct Args { const float *in; float *out; };
extern "C" __global__ void scale(const Args p) {
    extern __shared__ float staged[];
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    staged[threadIdx.x] = p.in[index];
    p.out[index] = staged[threadIdx.x] * 2 + 3;
}"#;

#[test]
#[ignore = "needs NVRTC"]
fn the_test_kernel_compiles() {
    let cubin = Compiler::with_cache(&Libraries::shared(), None).compile(SOURCE, "sm_90", &[]).unwrap();
    assert!(cubin.windows(5).any(|name| name == b"scale"));
}

#[test]
#[ignore = "needs a GPU"]
fn copies_cross_streams_and_running_out_of_memory_is_survived() {
    let first = stream();
    let device = first.device();
    println!("{:?}", device.info());
    let error = device.alloc(device.info().memory_bytes * 2).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");

    let second = device.stream(Priority::High).unwrap();
    let (buffer, mut pinned) = (device.alloc(8).unwrap(), device.alloc_pinned(8).unwrap());
    let (start, ready, end) = (device.event().unwrap(), device.untimed_event().unwrap(), device.event().unwrap());
    first.record(&start).unwrap();
    // SAFETY: all ranges lie in the two buffers, which outlive the wait below.
    unsafe {
        first.fill(buffer.address(), 9, 8).unwrap();
        first.upload(buffer.address(), &[1, 2, 3]).unwrap();
        first.copy(buffer.address() + 4, buffer.address(), 2).unwrap();
        first.record(&ready).unwrap();
        second.wait(&ready).unwrap();
        second.download(&mut pinned, buffer.address()).unwrap();
    }
    second.record(&end).unwrap();
    assert!(end.milliseconds_since(&start).unwrap() >= 0.0 && end.is_reached().unwrap());
    assert_eq!(*pinned, [1, 2, 3, 9, 1, 2, 9, 9]);
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_run_directly_and_in_graphs_even_after_a_failed_capture() {
    let stream = stream();
    let device = stream.device();
    let (major, minor) = device.info().compute_capability;
    let compiler = Compiler::with_cache(device.libraries(), None);
    let module = device.load_module(&compiler.compile(SOURCE, &format!("sm_{major}{minor}"), &[]).unwrap()).unwrap();
    assert!(module.function("absent").unwrap_err().to_string().contains("no kernel named"));
    let function = module.function("scale").unwrap();
    let shared_bytes = device.info().shared_bytes_per_block;
    function.set_max_shared_bytes(shared_bytes).unwrap();
    function.set_shared_carveout(100).unwrap();
    assert!(stream.capture(|| stream.synchronize()).is_err());

    let [input, middle, output] = [1, 2, 3].map(|seed| Data::random(&stream, Element::F32, 256, seed).unwrap());
    let expected: Vec<_> = input.values.iter().map(|value| (value * 2.0 + 3.0) * 2.0 + 3.0).collect();
    let plain = LaunchConfig { shared_bytes, ..LaunchConfig::new([4, 1, 1], [64, 1, 1]) };
    let dependent = LaunchConfig { dependent: true, ..plain };
    let configs = [plain, dependent, LaunchConfig { cluster: Some([2, 1, 1]), ..dependent }];
    assert_all(&configs[..if major >= 9 { 3 } else { 1 }], |config| {
        output.check(&stream, &expected, 0.0, &|| {
            for (from, to) in [(&input, &middle), (&middle, &output)] {
                let arguments = [from.address(), to.address()].map(u64::to_le_bytes);
                // SAFETY: the arguments match the kernel, and the grid covers exactly the buffers.
                unsafe { stream.launch(&function, config, arguments.as_flattened()) }?;
            }
            Ok(())
        })
    });
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn tensor_maps_are_encoded_and_bad_ones_refused() {
    let stream = stream();
    let device = stream.device();
    let buffer = device.alloc(1 << 20).unwrap();
    let tensor = MappedTensor {
        element: Element::F16,
        address: buffer.address(),
        dims: &[64, 32, 32, 2],
        strides: &[128, 128 * 32, 128 * 32 * 32],
        steps: &[1; 4],
        swizzle: Swizzle::Bytes128,
    };
    let tiled = device.tiled_map(&tensor, &[64, 8, 8, 1]).unwrap();
    assert_ne!(tiled.to_bytes(), device.im2col_map(&tensor, &[-1, -1], &[-1, -1], 64, 128).unwrap().to_bytes());
    assert!(matches!(device.tiled_map(&tensor, &[64, 8]), Err(Error::Invalid(_))));
    assert!(matches!(device.tiled_map(&tensor, &[64, 999, 8, 1]), Err(Error::Call { .. })));
}
