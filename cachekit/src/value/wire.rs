//! Reads MessagePack one item at a time, checking every length against the input.

use std::fmt::Display;

use rmp::Marker;

/// Input that a type did not accept. It keeps no message, which could quote a value.
#[derive(Debug, thiserror::Error)]
#[error("the input does not fit the type")]
pub(super) struct Rejected;

impl serde::de::Error for Rejected {
    fn custom<T: Display>(_: T) -> Self {
        Self
    }
}

pub(super) type Result<T> = std::result::Result<T, Rejected>;
/// The fields of a struct, or the variants of an enum.
pub(super) type Names = &'static [&'static str];

pub(super) const NIL: u8 = Marker::Null.to_u8();
const U8: u8 = Marker::U8.to_u8();
const U16: u8 = Marker::U16.to_u8();
const U32: u8 = Marker::U32.to_u8();
const STR8: u8 = Marker::Str8.to_u8();
const FALSE: u8 = Marker::False.to_u8();
const TRUE: u8 = Marker::True.to_u8();
const SHORTEST_TEXT: u8 = Marker::FixStr(0).to_u8();
const SHORTEST_MAP: u8 = Marker::FixMap(0).to_u8();

/// A scalar, or the header of a collection.
#[derive(Clone, Copy)]
pub(super) enum Item<'de> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    F32(f32),
    F64(f64),
    Text(&'de [u8]),
    Binary(&'de [u8]),
    Array(usize),
    Map(usize),
}

pub(super) struct Reader<'de> {
    pub rest: &'de [u8],
    /// Every element takes a byte, so all collections together cannot have more elements than the
    /// input has bytes. Holding headers to that keeps what they make us reserve linear.
    elements_left: usize,
}

impl<'de> Reader<'de> {
    pub fn new(bytes: &'de [u8]) -> Self {
        Self {
            rest: bytes,
            elements_left: bytes.len(),
        }
    }

    #[inline]
    pub fn item(&mut self) -> Result<Item<'de>> {
        let [marker] = self.fixed()?;
        Ok(match Marker::from_u8(marker) {
            Marker::Null => Item::Nil,
            Marker::True => Item::Bool(true),
            Marker::False => Item::Bool(false),
            Marker::FixPos(n) => Item::Unsigned(n.into()),
            Marker::U8 => Item::Unsigned(u8::from_be_bytes(self.fixed()?).into()),
            Marker::U16 => Item::Unsigned(u16::from_be_bytes(self.fixed()?).into()),
            Marker::U32 => Item::Unsigned(u32::from_be_bytes(self.fixed()?).into()),
            Marker::U64 => Item::Unsigned(u64::from_be_bytes(self.fixed()?)),
            Marker::FixNeg(n) => Item::Signed(n.into()),
            Marker::I8 => Item::Signed(i8::from_be_bytes(self.fixed()?).into()),
            Marker::I16 => Item::Signed(i16::from_be_bytes(self.fixed()?).into()),
            Marker::I32 => Item::Signed(i32::from_be_bytes(self.fixed()?).into()),
            Marker::I64 => Item::Signed(i64::from_be_bytes(self.fixed()?)),
            Marker::F32 => Item::F32(f32::from_be_bytes(self.fixed()?)),
            Marker::F64 => Item::F64(f64::from_be_bytes(self.fixed()?)),
            Marker::FixStr(len) => Item::Text(self.take(len.into())?),
            Marker::Str8 => Item::Text(self.prefixed::<1>()?),
            Marker::Str16 => Item::Text(self.prefixed::<2>()?),
            Marker::Str32 => Item::Text(self.prefixed::<4>()?),
            Marker::Bin8 => Item::Binary(self.prefixed::<1>()?),
            Marker::Bin16 => Item::Binary(self.prefixed::<2>()?),
            Marker::Bin32 => Item::Binary(self.prefixed::<4>()?),
            Marker::FixArray(len) => Item::Array(self.claim(len.into())?),
            Marker::Array16 => Item::Array(self.count::<2>()?),
            Marker::Array32 => Item::Array(self.count::<4>()?),
            Marker::FixMap(len) => Item::Map(self.claim(len.into())?),
            Marker::Map16 => Item::Map(self.count::<2>()?),
            Marker::Map32 => Item::Map(self.count::<4>()?),
            _ => return Err(Rejected),
        })
    }

    /// Consumes the next item if it is unsigned and fits 32 bits. Small enough to inline in a long list.
    #[inline(always)]
    pub fn unsigned(&mut self) -> Option<u64> {
        let (number, rest) = match *self.rest {
            [n @ 0..=0x7F, ref rest @ ..] => (n.into(), rest),
            [U8, n, ref rest @ ..] => (n.into(), rest),
            [U16, a, b, ref rest @ ..] => (u16::from_be_bytes([a, b]).into(), rest),
            [U32, a, b, c, d, ref rest @ ..] => (u32::from_be_bytes([a, b, c, d]).into(), rest),
            _ => return None,
        };
        self.rest = rest;
        Some(number)
    }

    /// Consumes the next item if it is text of under 256 bytes.
    #[inline(always)]
    pub fn short_text(&mut self) -> Option<&'de [u8]> {
        let (len, rest) = match *self.rest {
            [marker @ SHORTEST_TEXT..=0xBF, ref rest @ ..] => (marker - SHORTEST_TEXT, rest),
            [STR8, len, ref rest @ ..] => (len, rest),
            _ => return None,
        };
        let text;
        (text, self.rest) = rest.split_at_checked(len.into())?;
        Some(text)
    }

    /// Consumes the next item if it is a boolean.
    #[inline(always)]
    pub fn boolean(&mut self) -> Option<bool> {
        let [marker @ (FALSE | TRUE), ref rest @ ..] = *self.rest else {
            return None;
        };
        self.rest = rest;
        Some(marker == TRUE)
    }

    /// Consumes the next item if it is the header of a map with under 16 entries.
    #[inline(always)]
    pub fn short_map(&mut self) -> Option<usize> {
        let [marker @ SHORTEST_MAP..=0x8F, ref rest @ ..] = *self.rest else {
            return None;
        };
        let len = self.claim((marker - SHORTEST_MAP).into()).ok()?;
        self.rest = rest;
        Some(len)
    }

    /// Consumes the next item if it is nil.
    #[inline]
    pub fn skip_nil(&mut self) -> bool {
        let is_nil = self.rest.first() == Some(&NIL);
        self.rest = &self.rest[usize::from(is_nil)..];
        is_nil
    }

    /// Consumes the next item if it is this short text.
    #[inline(always)]
    pub fn skip_name(&mut self, name: &str) -> bool {
        if let [marker, rest @ ..] = self.rest
            && name.len() < 32
            && *marker == Marker::FixStr(name.len() as u8).to_u8()
            && let Some((text, rest)) = rest.split_at_checked(name.len())
            && are_equal(text, name.as_bytes())
        {
            self.rest = rest;
            return true;
        }
        false
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Rejected)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'de [u8]> {
        self.rest.split_off(..len).ok_or(Rejected)
    }

    fn length<const N: usize>(&mut self) -> Result<usize> {
        let bytes = self.fixed::<N>()?.into_iter();
        Ok(bytes.fold(0, |len, byte| len << 8 | usize::from(byte)))
    }

    fn prefixed<const N: usize>(&mut self) -> Result<&'de [u8]> {
        self.length::<N>().and_then(|len| self.take(len))
    }

    fn count<const N: usize>(&mut self) -> Result<usize> {
        self.length::<N>().and_then(|len| self.claim(len))
    }

    #[inline]
    fn claim(&mut self, elements: usize) -> Result<usize> {
        self.elements_left = self.elements_left.checked_sub(elements).ok_or(Rejected)?;
        Ok(elements)
    }
}

/// For texts of one length, under 32. A call of `memcmp` would cost more than the comparison.
#[inline(always)]
fn are_equal(a: &[u8], b: &[u8]) -> bool {
    #[inline(always)]
    fn by_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    match a.len() {
        ..2 => by_ends::<1>(a, b),
        2..4 => by_ends::<2>(a, b),
        4..8 => by_ends::<4>(a, b),
        8..16 => by_ends::<8>(a, b),
        16.. => by_ends::<16>(a, b),
    }
}

#[cfg(test)]
mod tests {
    use super::are_equal;

    #[test]
    fn names_differ_in_any_one_byte() {
        for len in 0..32 {
            let name = vec![b'a'; len];
            assert!(are_equal(&name, &name));
            for place in 0..len {
                let mut other = name.clone();
                other[place] = b'b';
                assert!(!are_equal(&name, &other), "{place} of {len}");
            }
        }
    }
}
