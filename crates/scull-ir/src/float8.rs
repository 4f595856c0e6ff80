//! The 8-bit floats of the Open Compute Project. No tensor has such a type: their values are held as f32, or their codes as u8.

/// Named by the bits of the exponent and of the mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float8 {
    /// Has no infinity.
    E4M3,
    E5M2,
}

impl Float8 {
    pub fn mantissa_bits(self) -> u32 {
        if self == Self::E4M3 { 3 } else { 2 }
    }

    pub fn largest(self) -> f32 {
        if self == Self::E4M3 { 448.0 } else { 57344.0 }
    }

    pub fn least_normal(self) -> f32 {
        if self == Self::E4M3 { 1.0 / 64.0 } else { 1.0 / 16384.0 }
    }

    /// To the nearest, with ties to even. What is too large, or infinite, gives the largest.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        let size = value.abs().clamp(0.0, self.largest());
        // A sum with this has no room for more of the value's bits than are wanted.
        let shifter = f32::from_bits(size.max(self.least_normal()).to_bits() & 0x7f80_0000)
            * (1 << (23 - self.mantissa_bits())) as f32;
        (size + shifter - shifter).copysign(value)
    }

    /// The code of the value that [`Self::round`] gives.
    pub fn encode(self, value: f32) -> u8 {
        let (size, least, bits) = (self.round(value).abs(), self.least_normal(), self.mantissa_bits());
        let code = match size {
            _ if size.is_nan() => 127,
            _ if size < least => (size / least * (1 << bits) as f32) as u32,
            _ => ((size.to_bits() - least.to_bits()) >> (23 - bits)) + (1 << bits),
        };
        code as u8 | u8::from(value.is_sign_negative()) << 7
    }

    pub fn decode(self, code: u8) -> f32 {
        let (rest, least, bits) = (u32::from(code & 127), self.least_normal(), self.mantissa_bits());
        let size = match (self, rest) {
            (Self::E5M2, 124) => f32::INFINITY,
            (Self::E5M2, 125..) | (Self::E4M3, 127) => f32::NAN,
            _ if rest < 1 << bits => rest as f32 * least / (1 << bits) as f32,
            _ => f32::from_bits(least.to_bits() + ((rest - (1 << bits)) << (23 - bits))),
        };
        if code < 128 { size } else { -size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_have_the_standards_values() {
        assert_eq!(
            [0x01, 0x08, 0x38, 0x7e, 0xc4].map(|code| Float8::E4M3.decode(code)),
            [0.5f32.powi(9), 1.0 / 64.0, 1.0, 448.0, -3.0]
        );
        for code in 0..=255 {
            let (found, half) = (Float8::E5M2.decode(code), half::f16::from_bits(u16::from(code) << 8).to_f32());
            assert!(found == half || (found.is_nan() && half.is_nan()));
        }
    }

    #[test]
    fn values_go_to_the_nearest_code_and_ties_to_the_even_one() {
        for format in [Float8::E4M3, Float8::E5M2] {
            let last = format.encode(f32::INFINITY);
            assert!(format.decode(last) == format.largest() && format.decode(format.encode(f32::NAN)).is_nan());
            for code in 0..last {
                let tie = (format.decode(code) + format.decode(code + 1)) / 2.0;
                let found =
                    [-format.decode(code), tie.next_down(), tie, tie.next_up()].map(|value| format.encode(value));
                assert_eq!(found, [code | 128, code, code + code % 2, code + 1]);
            }
        }
    }
}
