//! The types of host steps.

use super::{Type, check_axis, check_ranks};
use crate::{Body, DType, Dim, Factorization, Graph, ListOp, Op, Port, Relation, Result, Shape, bail, ensure};

impl Graph {
    pub(super) fn infer_host_step(&mut self, op: &Op, inputs: &[Type]) -> Result<Vec<Type>> {
        match (op, inputs) {
            (Op::Seed, []) => Ok(vec![(DType::I64, vec![Dim::ONE])]),
            (Op::ReadSizes(symbols), [(dtype, shape)]) => {
                ensure!(dtype.is_integer(), Model, "sizes must be integers, found {dtype}");
                let elements = self.dims.product(shape);
                self.require(elements, Relation::Equal, symbols.len().into(), "the numbers of sizes")?;
                Ok(Vec::new())
            }
            (Op::NonZero { count }, [(_, shape)]) => Ok(vec![(DType::I64, vec![shape.len().into(), *count])]),
            (Op::Factor(kind), [(DType::F64, shape)]) => self.factors(*kind, shape),
            (Op::List(step), [list, others @ ..]) => self.list_results(step, list, others),
            (Op::If { branches: [first, second], outputs }, [condition, arguments @ ..]) => {
                self.check_condition(condition)?;
                let results = declared(&results_of(first, arguments)?, outputs)?;
                ensure!(are_alike(&results_of(second, arguments)?, &results), Unsupported, "{DISAGREEMENT}");
                Ok(results)
            }
            (Op::While { body, outputs, collected }, [condition, arguments @ ..])
                if outputs.len().checked_sub(*collected).is_some_and(|carried| carried <= arguments.len()) =>
            {
                self.check_condition(condition)?;
                loop_results(body, arguments, outputs, outputs.len() - collected)
            }
            _ => bail!(Model, "{} cannot take {} operands", op.name(), inputs.len()),
        }
    }

    fn factors(&mut self, kind: Factorization, shape: &[Dim]) -> Result<Vec<Type>> {
        let [ref batch @ .., rows, columns] = shape[..] else { bail!(Model, "only matrices have factors") };
        if matches!(kind, Factorization::SymmetricEigen | Factorization::Eigen) {
            self.require(rows, Relation::Equal, columns, "the sides of a square matrix")?;
        }
        let (least, two) = (self.dims.min(rows, columns), Dim::Fixed(2));
        let reals = |sizes: &[Dim]| (DType::F64, [batch, sizes].concat());
        let steps = |sizes: &[Dim]| (DType::I32, [batch, sizes].concat());
        let inner = |complete: bool| if complete { [rows, columns] } else { [least; 2] };
        Ok(match kind {
            Factorization::Lu { .. } => vec![reals(&[rows, columns]), steps(&[least]), steps(&[])],
            Factorization::Qr { complete } => {
                vec![reals(&[rows, inner(complete)[0]]), reals(&[inner(complete)[0], columns])]
            }
            Factorization::Singular { complete } => {
                vec![reals(&[rows, inner(complete)[0]]), reals(&[least]), reals(&[inner(complete)[1], columns])]
            }
            Factorization::SymmetricEigen => vec![reals(&[rows]), reals(&[rows, rows])],
            Factorization::Eigen => vec![reals(&[rows, two]), reals(&[rows, rows, two])],
        })
    }

    fn list_results(&mut self, step: &ListOp, (dtype, shape): &Type, others: &[Type]) -> Result<Vec<Type>> {
        let [length, Dim::ZERO, ref own @ ..] = shape[..] else { bail!(Model, "expected a list") };
        let list = |length: Dim, element: &[Dim]| (*dtype, [&[length, Dim::ZERO], element].concat());
        let mut require_inside = |start: Dim, count: Dim| {
            let end = self.dims.add(start, count);
            self.require(start, Relation::AtLeast, Dim::ZERO, "an index, counted from the start,")?;
            self.require(length, Relation::AtLeast, end, "the length of an indexed array")
        };
        Ok(match (step, others) {
            (ListOp::Write { index, element }, [x]) => {
                let alike =
                    [(*dtype, own.to_vec()), x.clone()].map(|given| are_alike(&[given], &[(*dtype, element.clone())]));
                ensure!(alike == [true; 2], Unsupported, "an array's elements must have one type and rank");
                self.require(*index, Relation::AtLeast, Dim::ZERO, "an array's index")?;
                let needed = self.dims.add(*index, Dim::ONE);
                vec![list(self.dims.max(length, needed), element)]
            }
            (ListOp::Read { index, element }, []) => {
                check_ranks(own, element)?;
                require_inside(*index, Dim::ONE)?;
                vec![(*dtype, element.clone())]
            }
            (&ListOp::Range { start, length }, []) => {
                require_inside(start, length).map(|()| vec![list(length, own)])?
            }
            (ListOp::Join { axis, output }, []) => {
                check_ranks(axis.map_or(&shape[1..], |_| own), output)?;
                check_axis(axis.unwrap_or(0), output)?;
                self.require(length, Relation::AtLeast, Dim::ONE, "the length of a joined array")?;
                vec![(*dtype, output.clone()), (DType::I64, vec![length, own.len().into()])]
            }
            _ => bail!(Model, "a step on a list cannot take {} operands", others.len() + 1),
        })
    }

    fn check_condition(&mut self, (dtype, shape): &Type) -> Result<()> {
        ensure!(*dtype == DType::Bool, Model, "the condition must be bool, found {dtype}");
        let elements = self.dims.product(shape);
        self.require(elements, Relation::Equal, Dim::ONE, "the element counts of a condition")
    }
}

const DISAGREEMENT: &str = "nested graphs give results of different types or ranks";

/// What a nested graph gives, in its own sizes.
fn results_of(Body(body): &Body, arguments: &[Type]) -> Result<Vec<Type>> {
    let types = |ports: &[Port]| ports.iter().map(|port| body.type_of(port.value)).collect::<Vec<_>>();
    ensure!(are_alike(&types(&body.inputs), arguments), Model, "a nested graph's inputs differ from its arguments");
    Ok(types(&body.outputs))
}

/// A nested graph's results in the shapes that its node declares.
fn declared(given: &[Type], outputs: &[Shape]) -> Result<Vec<Type>> {
    let results: Vec<Type> = given.iter().zip(outputs).map(|(given, shape)| (given.0, shape.clone())).collect();
    ensure!(results.len() == outputs.len() && are_alike(given, &results), Unsupported, "{DISAGREEMENT}");
    Ok(results)
}

fn loop_results(body: &Body, arguments: &[Type], outputs: &[Shape], carried: usize) -> Result<Vec<Type>> {
    let mut given = results_of(body, arguments)?;
    let [(DType::Bool, _), given @ ..] = &mut given[..] else { bail!(Model, "a loop gives no condition") };
    // The next trip must take them. The first may have had other sizes.
    let taken: Vec<Type> = body.0.inputs.iter().take(carried).map(|port| body.0.type_of(port.value)).collect();
    let is_kept = given.get(..carried).is_some_and(|next| are_alike(next, &taken));
    ensure!(is_kept, Model, "a loop changes a carried type or rank");
    for ((_, shape), stacked) in given.iter_mut().zip(outputs).skip(carried) {
        shape.insert(0, stacked.first().copied().unwrap_or(Dim::ZERO));
    }
    declared(given, outputs)
}

/// Whether two lists agree in types, ranks and the sizes that both fix.
fn are_alike(a: &[Type], b: &[Type]) -> bool {
    let sizes_agree = |(a, b): (&Dim, &Dim)| a.fixed().zip(b.fixed()).is_none_or(|(a, b)| a == b);
    let alike = |(a, b): (&Type, &Type)| a.0 == b.0 && a.1.len() == b.1.len() && a.1.iter().zip(&b.1).all(sizes_agree);
    a.len() == b.len() && a.iter().zip(b).all(alike)
}
