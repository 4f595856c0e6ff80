//! The memory pool, over a stand-in driver that counts what it is asked to do.

use scull_device::{Device, Error, Libraries, Priority, Search, take_last_error};

use crate::stand_ins::{Variables, driver, folders};

const MIB: usize = 1 << 20;

/// A GPU of 4 GiB. Events are not reached while it is `busy`, which a wait on the host ends.
const DRIVER: &str = r#"
long taken, calls, host_waits, device_waits, busy, streams = 10, count, sizes[4096];
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 1; return 0; }
int cuMemGetInfo_v2(long *free, long *total) { *total = 4l << 30; *free = *total - taken; return 0; }
int cuMemAllocManaged(long *address, long bytes) {
    calls++, taken += sizes[++count] = bytes, *address = count << 33;
    return 0;
}
int cuMemAlloc_v2(long *address, unsigned long bytes) {
    return bytes > (4l << 30) - taken ? 2 : cuMemAllocManaged(address, bytes);
}
int cuMemFree_v2(long address) { calls++, host_waits++, taken -= sizes[address >> 33]; return 0; }
int cuStreamCreateWithPriority(long *stream) { *stream = streams++; return 0; }
int cuStreamWaitEvent() { device_waits++; return 0; }
int cuEventQuery() { return busy ? 600 : 0; }
int cuEventSynchronize() { host_waits++; return busy = 0; }
"#;

fn gpu() -> (Device, Variables) {
    let (_root, [folder]) = folders();
    driver(&folder, DRIVER);
    let variables = Variables::of(&folder.join("libcuda.so.1"));
    (Device::open(&Libraries::new(Search::only([folder])), 0).unwrap(), variables)
}

#[test]
fn a_warm_pool_leaves_the_driver_alone_and_a_shrink_gives_all_back() {
    let (device, driver) = gpu();
    let round = || [0, 100, 300_000, 5 * MIB, 90 * MIB].map(|bytes| device.alloc(bytes).unwrap());
    let used = 2 * 256 + 300_032 + 95 * MIB;
    drop(round());
    let calls = driver.get("calls");
    (0..100).for_each(|_| drop(round()));
    let [_, kept, ..] = round();
    assert_eq!((driver.get("calls"), driver.get("host_waits")), (calls, 0));

    // Whoever opens the GPU again sees the same pool.
    let stats = Device::open(device.libraries(), 0).unwrap().memory_stats().unwrap();
    assert_eq!((stats.used, stats.peak, stats.reserved, stats.smallest_chunk), (256, used, driver.get("taken"), 256));
    assert_eq!(stats.available, 4096 * MIB - 256);
    assert_eq!((device.shrink().unwrap(), driver.get("taken")), (stats.reserved - 2 * MIB, 2 * MIB));
    drop((kept, device));
    assert_eq!(driver.get("taken"), 0);
}

#[test]
fn the_initial_size_and_the_growth_serve_later_requests() {
    let (device, driver) = gpu();
    device.reserve(100 * MIB).and(device.reserve(50 * MIB)).unwrap();
    let _first = [60 * MIB, 39 * MIB, 1000].map(|bytes| device.alloc(bytes).unwrap());
    assert_eq!((driver.get("calls"), driver.get("taken")), (1, 100 * MIB));
    device.set_memory_growth(64 * MIB);
    let _second = [30 * MIB; 2].map(|bytes| device.alloc(bytes).unwrap());
    assert_eq!((driver.get("calls"), driver.get("taken")), (2, 164 * MIB));
    assert!(device.reserve(5000 * MIB).unwrap_err().is_out_of_memory());
}

#[test]
fn running_out_gives_the_sizes_and_leaves_everything_usable() {
    let (device, driver) = gpu();
    device.set_memory_limit(Some(101 * MIB));
    let kept = device.alloc(60 * MIB).unwrap();
    drop(device.alloc(4 * MIB).unwrap());
    // Only the exact size fits, and only once the idle chunk has gone.
    drop(device.alloc(41 * MIB).unwrap());
    let error = device.alloc(41 * MIB + 1).unwrap_err().to_string();
    let sizes = "42991617 bytes were asked for, and 62914560 are held already under a limit of 105906176";
    assert_eq!(error, format!("GPU 0 is out of memory: {sizes} (FLAGS_gpu_memory_limit_mb)"));
    assert_eq!((take_last_error(), take_last_error()), (Some(error), None));
    assert!(device.alloc_unpooled(42 * MIB).is_err() && device.alloc_managed(42 * MIB).is_err());
    let stats = device.memory_stats().unwrap();
    assert_eq!((stats.used, stats.available, stats.peak_reserved), (kept.bytes(), 41 * MIB, 101 * MIB));

    device.set_memory_limit(None);
    for bytes in [4037 * MIB, usize::MAX] {
        // The stand-in would grant the managed memory, as a real driver does.
        for refused in [device.alloc(bytes), device.alloc_managed(bytes)] {
            assert!(
                matches!(refused, Err(Error::OutOfMemory { requested, free, .. }) if (requested, free) == (bytes, 4036 * MIB))
            );
        }
    }
    drop(device.alloc_managed(4036 * MIB).unwrap());
    assert_eq!(driver.get("taken"), 60 * MIB);
}

#[test]
fn a_block_in_use_goes_only_to_its_own_stream_until_the_device_has_caught_up() {
    let (device, driver) = gpu();
    let [own, other] = [Priority::Normal; 2].map(|priority| device.stream(priority).unwrap());
    driver.set("busy", 1);
    let use_once = || {
        let buffer = own.alloc(8 * MIB).unwrap();
        buffer.hold_until(&own.fence().unwrap());
        buffer.address()
    };
    let address = use_once();
    assert!((0..100).all(|_| use_once() == address));
    assert!((100..=300).contains(&driver.get("device_waits")));
    let strangers = [other.alloc(8 * MIB).unwrap(), device.alloc(8 * MIB).unwrap()];
    assert!(strangers.iter().all(|buffer| buffer.address() != address));
    driver.set("busy", 0);
    assert_eq!((other.alloc(8 * MIB).unwrap().address(), driver.get("host_waits")), (address, 0));

    // With no other memory to be had, waiting is better than failing.
    driver.set("busy", 1);
    device.set_memory_limit(Some(24 * MIB));
    assert_eq!((use_once(), other.alloc(8 * MIB).unwrap().address()), (address, address));
    assert_eq!(driver.get("host_waits"), 1);
}

#[test]
fn an_arena_that_keeps_growing_leaves_a_bounded_trail() {
    let (device, driver) = gpu();
    for bytes in (1..=100).map(|step| step * 10 * MIB) {
        drop(device.alloc(bytes).unwrap());
        assert!(driver.get("taken") <= bytes + bytes.max(256 * MIB), "{bytes}");
    }
}
