//! Positions in dense row-major tensors.

/// The number of elements in a shape.
pub(crate) fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// The coordinates of the element at `offset`.
pub(crate) fn coordinates(mut offset: usize, shape: &[usize]) -> Vec<usize> {
    let mut position = vec![0; shape.len()];
    for (index, &size) in position.iter_mut().zip(shape).rev() {
        (offset, *index) = (offset / size, offset % size);
    }
    position
}

/// The offset of the element at `position`.
pub(crate) fn offset(position: &[usize], shape: &[usize]) -> usize {
    position.iter().zip(shape).fold(0, |offset, (index, size)| offset * size + index)
}

/// For each element of the shape `to`, in order, the offset of the element of `from` that broadcasts to it.
pub(crate) fn broadcast(from: &[usize], to: &[usize]) -> impl Iterator<Item = usize> + use<> {
    struct Axis {
        index: usize,
        size: usize,
        stride: usize,
    }
    let axis = |axis: usize| {
        let stride = if from[axis] == 1 { 0 } else { count(&from[axis + 1..]) };
        Axis { index: 0, size: to[axis], stride }
    };
    let mut axes: Vec<Axis> = (0..to.len()).rev().map(axis).collect();
    let mut next = 0;
    (0..count(to)).map(move |_| {
        let current = next;
        for Axis { index, size, stride } in &mut axes {
            if *index + 1 < *size {
                *index += 1;
                next += *stride;
                break;
            }
            next -= *index * *stride;
            *index = 0;
        }
        current
    })
}
