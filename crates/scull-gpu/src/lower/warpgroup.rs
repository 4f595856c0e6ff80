//! Generates the functions around `wgmma`, whose instruction lists every accumulator.

use scull_ir::DType;

/// Where the operands are, which also names the function.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// Both are in shared memory, with their depth along the rows.
    Shared,
    /// Also, their bytes are codes of e4m3.
    Float8,
    /// `a` is in registers.
    Held,
    /// Also, the depth of `b` runs down its rows.
    Transposed,
}

/// `d[64 x columns] (+)= a[64 x 32 bytes] * b[columns x 32 bytes]`.
pub fn warpgroup_multiply(form: Form, columns: i64, dtype: DType) -> String {
    let count = columns / 2;
    let list = |item: &dyn Fn(i64) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let (sum, class) = if dtype.is_byte() && form != Form::Float8 { ("int", 'r') } else { ("float", 'f') };
    let (registers, constraints) = (list(&|i| format!("%{i}")), list(&|i| format!("\"+{class}\"(d[{i}])")));
    let (head, of_halves) = match form {
        Form::Shared | Form::Float8 => ("template <class> DEVICE void warpgroup_multiply", ", 1, 1, 0, 0"),
        Form::Held => ("DEVICE void warpgroup_multiply_held", ", 1, 1, 0"),
        Form::Transposed => ("template <class> DEVICE void warpgroup_multiply_transposed", ", 1, 1, 1"),
    };
    let (depth, types, signs_and_transposes) = match dtype {
        _ if form == Form::Float8 => (32, "f32.e4m3.e4m3", ", 1, 1"),
        DType::F16 => (16, "f32.f16.f16", of_halves),
        DType::BF16 => (16, "f32.bf16.bf16", of_halves),
        DType::U8 => (32, "s32.u8.s8", ""),
        DType::I8 => (32, "s32.s8.s8", ""),
        _ => (8, "f32.tf32.tf32", ", 1, 1"),
    };
    let [b, accumulate, a0, a1, a2, a3] = [0, 1, 2, 3, 4, 5].map(|index| count + index);
    let (parameter, a, given) = match form {
        Form::Shared | Form::Float8 => ("u64 a", format!("%{a0}"), r#""l"(a)"#),
        _ => (
            "const unsigned (&a)[4]",
            format!("{{%{a0}, %{a1}, %{a2}, %{a3}}}"),
            r#""r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])"#,
        ),
    };
    format!(
        r#"#ifndef SCULL_EMULATED
{head}({sum} (&d)[{count}], {parameter}, u64 b, bool accumulate) {{
    asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{accumulate}, 0;"
        "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{types} {{{registers}}}, {a}, %{b}, keep{signs_and_transposes}; }}"
        : {constraints} : "l"(b), "r"((int)accumulate), {given});
}}
#endif
"#
    )
}
