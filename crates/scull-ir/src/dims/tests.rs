use super::*;
use crate::Sizes;

#[test]
fn one_size_reached_two_ways_is_one_expression() {
    let mut dims = Dims::default();
    let height = dims.symbol("h");
    let lowered = dims.sub(height, Dim::ONE);
    let halved = dims.floor_div(lowered, Dim::Fixed(2));
    assert_eq!(dims.add(halved, Dim::ONE), dims.ceil_div(height, Dim::Fixed(2)));
}

#[test]
fn common_factors_cancel() {
    let mut dims = Dims::default();
    let (batch, width) = (dims.symbol("n"), dims.symbol("w"));
    let length = dims.add(width, Dim::ONE);
    let total = dims.product(&[batch, length, Dim::Fixed(120)]);
    let known = dims.product(&[length, Dim::Fixed(8)]);
    assert_eq!(dims.floor_div(total, known), dims.mul(batch, Dim::Fixed(15)));
    assert_eq!(dims.exact_div(total, width), None);
    assert_eq!((dims.known_factor(total), dims.known_factor(length)), (120, 1));
}

#[test]
fn a_size_far_from_its_symbols_stands_for_itself() {
    let mut dims = Dims::default();
    let mut symbols = vec![dims.symbol("first")];
    let mut least = symbols[0];
    for link in 0..100 {
        symbols.push(dims.symbol("next"));
        least = dims.min(least, symbols[link + 1]);
        match link {
            1 => assert_eq!(dims.determinants(&[least, Dim::ONE]), symbols),
            99 => assert_eq!(dims.determinants(&[least, Dim::ONE]), [least]),
            _ => {}
        }
    }
}

#[test]
fn random_expressions_evaluate_as_plain_arithmetic() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut dims = Dims::default();
        let symbols = [(dims.symbol("a"), random.i64(1..50)), (dims.signed_symbol("b"), random.i64(-50..-1))];
        let mut known = symbols.to_vec();
        known.extend([-3, 1, 2, 8].map(|value| (Dim::Fixed(value), value)));
        for _ in 0..12 {
            let [(a, x), (b, y)] = [(); 2].map(|()| known[random.usize(..known.len())]);
            known.push(match random.u8(..6) {
                0 => (dims.add(a, b), x + y),
                1 if x.abs() < 999 && y.abs() < 999 => (dims.mul(a, b), x * y),
                2 if y != 0 => (dims.floor_div(a, b), (x as f64 / y as f64).floor() as i64),
                3 => (dims.min(a, b), x.min(y)),
                4 => (dims.max(a, b), x.max(y)),
                _ => (dims.sub(a, b), x - y),
            });
        }
        let mut sizes = Sizes::new(&dims);
        // Half the seeds bind one symbol at a time, as host steps do.
        for (symbol, value) in symbols {
            if seed % 2 == 1 {
                sizes.evaluate(&dims).unwrap();
            }
            sizes.bind(symbol, value);
        }
        sizes.evaluate(&dims).unwrap();
        for (dim, expected) in known {
            assert_eq!(sizes.try_get(dim), Some(expected), "seed {seed}: {}", dims.show(dim));
        }
    }
}
