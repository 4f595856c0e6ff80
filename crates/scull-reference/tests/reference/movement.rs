use scull_ir::DType::{I16, I32, I64};
use scull_ir::{Dim, ErrorKind, Op, PadMode, Range, Tensor};

use crate::{apply, dims, floats, integers, pads, try_apply};

/// `[[1, 2, 3], [4, 5, 6]]`.
fn matrix() -> Tensor {
    integers(I16, &[2, 3], &[1, 2, 3, 4, 5, 6])
}

#[test]
fn rearrangements() {
    let range = |start, step, length| Range { start: Dim::Fixed(start), step, length: Dim::Fixed(length) };
    let moved = |op| apply(op, &[&matrix()]);
    assert_eq!(moved(Op::Transpose(vec![1, 0])), integers(I16, &[3, 2], &[1, 4, 2, 5, 3, 6]));
    assert_eq!(moved(Op::Reshape(dims(&[6]))), integers(I16, &[6], &[1, 2, 3, 4, 5, 6]));
    assert_eq!(moved(Op::Slice(vec![range(1, -1, 2), range(0, 2, 2)])), integers(I16, &[2, 2], &[4, 6, 1, 3]));
    assert_eq!(moved(Op::Slice(vec![range(9, 1, 0), range(0, 1, 3)])), integers(I16, &[0, 3], &[]));
    let expanded = apply(Op::Expand(dims(&[2, 2, 2])), &[&integers(I16, &[1, 2, 1], &[7, 8])]);
    assert_eq!(expanded.to_i64(), [7, 7, 8, 8, 7, 7, 8, 8]);
    let parts = [integers(I16, &[2, 1], &[7, 8]), integers(I16, &[2, 0], &[]), matrix()];
    assert_eq!(apply(Op::Concat { axis: 1 }, &parts.each_ref()), integers(I16, &[2, 4], &[7, 1, 2, 3, 8, 4, 5, 6]));
}

#[test]
fn moving_keeps_every_bit() {
    let signalling = f32::from_bits(0x7f80_0001);
    let expanded = apply(Op::Expand(dims(&[2])), &[&Tensor::from_slice(&[1], &[signalling]).unwrap()]);
    assert_eq!(expanded, Tensor::from_slice(&[2], &[signalling; 2]).unwrap());
}

#[test]
fn padding() {
    for (mode, expected) in [
        (PadMode::Constant(9.0), [9, 9, 1, 2, 3, 9, 9, 9, 4, 5, 6, 9, 9, 9, 9, 9, 9, 9]),
        (PadMode::Edge, [1, 1, 1, 2, 3, 3, 4, 4, 4, 5, 6, 6, 4, 4, 4, 5, 6, 6]),
        (PadMode::Reflect, [3, 2, 1, 2, 3, 2, 6, 5, 4, 5, 6, 5, 3, 2, 1, 2, 3, 2]),
    ] {
        let padded = apply(Op::Pad { pads: pads(&[(0, 1), (2, 1)]), mode }, &[&matrix()]);
        assert_eq!(padded, integers(I16, &[3, 6], &expected), "{mode:?}");
    }
    let op = Op::Pad { pads: pads(&[(1, 1)]), mode: PadMode::Constant(0.5) };
    assert_eq!(apply(op, &[&floats(&[0], &[])]).to_f64(), [0.5, 0.5]);
}

#[test]
fn gathers_count_negative_indices_from_the_end() {
    let indices = integers(I32, &[1, 2], &[-1, 0]);
    assert_eq!(apply(Op::Gather { axis: 1 }, &[&matrix(), &indices]), integers(I16, &[2, 1, 2], &[3, 1, 6, 4]));
    assert_eq!(apply(Op::Gather { axis: 0 }, &[&matrix(), &integers(I64, &[], &[1])]), integers(I16, &[3], &[4, 5, 6]));
    assert_eq!(apply(Op::GatherElements { axis: 0 }, &[&matrix(), &indices]), integers(I16, &[1, 2], &[4, 2]));
}

#[test]
fn an_index_out_of_range_is_an_input_error() {
    for op in [Op::Gather { axis: 1 }, Op::GatherElements { axis: 1 }] {
        for index in [3, -4, i64::MIN] {
            let error = try_apply(op.clone(), &[&matrix(), &integers(I64, &[1, 1], &[index])]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Input);
            assert_eq!(error.to_string(), format!("the node: index {index} is out of range for an axis of size 3"));
        }
    }
}

#[test]
fn a_result_too_large_for_memory_is_an_error() {
    let mut graph = scull_ir::Graph::default();
    let length = graph.dims.symbol("n");
    graph.add_input("x", scull_ir::DType::F32, vec![length]).unwrap();
    let huge = graph.dims.mul(length, Dim::Fixed(1 << 58));
    let result = graph.add(Op::Iota(huge), &[]).unwrap();
    graph.add_output("y", result);
    assert_eq!(scull_reference::run(&graph, &[&floats(&[1], &[1.0])]).unwrap_err().kind(), ErrorKind::Memory);
}
