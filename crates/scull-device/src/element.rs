/// How the numbers of a library operation are stored and multiplied. Sums are in f32, or in f64 for `F64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F16,
    Bf16,
    /// Stored as f32; tensor cores may round the factors to a 10-bit mantissa.
    Tf32,
    F32,
    F64,
    /// Signed or not. Only tensor maps take it.
    Byte,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::Byte => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::Tf32 | Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}
