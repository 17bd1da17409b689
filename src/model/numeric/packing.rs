//! int4 and int2 storage: two's complement, first element in the lowest bits, no row padding.

/// Packs `codes` of `bits` bits (2, 4 or 8) into `packed`, which holds just enough bytes.
#[inline(always)]
pub fn pack(codes: &[i8], bits: usize, packed: &mut [u8]) {
    #[inline(always)]
    fn by<const N: usize>(codes: &[i8], packed: &mut [u8]) {
        let byte = |group: &[i8]| {
            let mask = u8::MAX >> (8 - 8 / N);
            group
                .iter()
                .enumerate()
                .fold(0, |byte, (i, &code)| byte | (code as u8 & mask) << (i * 8 / N))
        };
        let (whole, rest) = codes.as_chunks::<N>();
        packed.iter_mut().zip(whole).for_each(|(out, group)| *out = byte(group));
        if let Some(last) = packed.get_mut(whole.len()) {
            *last = byte(rest);
        }
    }
    match bits {
        2 => by::<4>(codes, packed),
        4 => by::<2>(codes, packed),
        _ => by::<1>(codes, packed),
    }
}

/// Fills `codes` from the start of `packed`.
#[inline(always)]
pub fn unpack(packed: &[u8], bits: usize, codes: &mut [i8]) {
    #[inline(always)]
    fn by<const N: usize>(packed: &[u8], codes: &mut [i8]) {
        let code = |byte: u8, i: usize| ((byte << (8 - (i + 1) * 8 / N)) as i8) >> (8 - 8 / N);
        let (whole, rest) = codes.as_chunks_mut::<N>();
        for (i, out) in rest.iter_mut().enumerate() {
            *out = code(packed[whole.len()], i);
        }
        for (group, &byte) in whole.iter_mut().zip(packed) {
            *group = std::array::from_fn(|i| code(byte, i));
        }
    }
    match bits {
        2 => by::<4>(packed, codes),
        4 => by::<2>(packed, codes),
        _ => by::<1>(packed, codes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_lengths_round_trip() {
        for (bits, codes, bytes) in
            [(4, &[-8, 7, -1][..], &[0x78, 0x0f][..]), (2, &[-2, 1, 0, -1, 1], &[0b1100_0110, 1])]
        {
            let mut packed = vec![0; bytes.len()];
            let mut back = vec![0; codes.len()];
            pack(codes, bits, &mut packed);
            unpack(&packed, bits, &mut back);
            assert_eq!((&packed[..], &back[..]), (bytes, codes));
        }
    }
}
