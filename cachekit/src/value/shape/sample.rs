//! Makes up a value of any type by trial, to get a probe past the first elements of a tuple.

use std::any::TypeId;

use serde::de::value::{BorrowedStrDeserializer, MapDeserializer};
use serde::de::{DeserializeSeed, Deserializer, EnumAccess, SeqAccess, VariantAccess, Visitor};

use crate::value::MAX_DEPTH;
use crate::value::decoder::RAW_JSON;
use crate::value::wire::{Names, Rejected, Result};

const MAX_REVISIONS: usize = 512;

/// Texts that parse as numbers, dates, ids, addresses and most validated text.
const TEXTS: Names = &[
    "1",
    "2001-01-01T01:01:01Z",
    "2001-01-01T01:01:01",
    "2001-01-01",
    "01:01:01",
    "2001-01-01T01:01:01+00:00[UTC]",
    "01010101-0101-4101-8101-010101010101",
    "01010101010101010101010101",
    "sample",
    "sample@example.com",
    "https://example.com/",
    "127.0.0.1",
    "1.0.0",
    "PT1S",
    "UTC",
    "USD",
    "",
];
const BYTE_LENGTHS: &[usize] = &[16, 12, 32, 0];

/// The choices that make a sample, in the order that the type asks for them.
#[derive(Clone, Default)]
pub(super) struct Choices {
    made: Vec<Choice>,
    /// How many of them the latest trial used.
    used: usize,
    revisions: usize,
}

#[derive(Clone, Copy)]
struct Choice {
    taken: usize,
    options: usize,
    is_variant: bool,
}

impl Choices {
    pub fn sampler(&mut self) -> Sampler<'_> {
        self.used = 0;
        Sampler {
            choices: self,
            enclosing: Vec::new(),
        }
    }

    /// After a failed trial, changes its last choice or, once that has no options left, the variant
    /// chosen before it. Returns false when there is nothing more to try.
    pub fn revise(&mut self) -> bool {
        self.made.truncate(self.used);
        self.revisions += 1;
        let mut is_last = true;
        while let Some(mut choice) = self.made.pop() {
            choice.taken += 1;
            if (is_last || choice.is_variant) && choice.taken < choice.options {
                self.made.push(choice);
                return self.revisions <= MAX_REVISIONS;
            }
            is_last = false;
        }
        false
    }

    fn choose<T: Copy>(&mut self, options: &[T], is_variant: bool) -> Result<T> {
        if self.used == self.made.len() {
            self.made.push(Choice {
                taken: 0,
                options: options.len(),
                is_variant,
            });
        }
        let taken = self.made[self.used].taken;
        self.used += 1;
        options.get(taken).copied().ok_or(Rejected)
    }
}

pub(super) struct Sampler<'a> {
    choices: &'a mut Choices,
    enclosing: Vec<TypeId>,
}

impl Sampler<'_> {
    /// Refuses a type inside itself, which sends the search to a variant that ends the recursion.
    fn inside<V, T>(&mut self, visit: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let visitor = typeid::of::<V>();
        if self.enclosing.contains(&visitor) || self.enclosing.len() == MAX_DEPTH {
            return Err(Rejected);
        }
        self.enclosing.push(visitor);
        let value = visit(self);
        self.enclosing.pop();
        value
    }
}

fn no_entries<'de, V: Visitor<'de>>(visitor: V) -> Result<V::Value> {
    visitor.visit_map(MapDeserializer::new(std::iter::empty::<((), ())>()))
}

macro_rules! constants {
    ($($($method:ident)* => $visit:ident($($value:expr)?),)*) => {$(
        constants!(@each [$($method)*] $visit ($($value)?));
    )*};
    (@each [$($method:ident)*] $visit:ident $arguments:tt) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit $arguments
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Sampler<'_> {
    type Error = Rejected;

    constants! {
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 => visit_u64(1),
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 => visit_i64(1),
        deserialize_u128 => visit_u128(1),
        deserialize_i128 => visit_i128(1),
        deserialize_f32 deserialize_f64 => visit_f64(1.0),
        deserialize_bool => visit_bool(true),
        deserialize_char => visit_char('a'),
        deserialize_option => visit_none(),
        deserialize_unit deserialize_ignored_any => visit_unit(),
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.choices.choose(&[0, 1, 2, 3], true)? {
            0 => self.deserialize_u64(visitor),
            1 => self.deserialize_str(visitor),
            2 => no_entries(visitor),
            _ => visitor.visit_unit(),
        }
    }

    serde::forward_to_deserialize_any!(identifier);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_str(self.choices.choose(TEXTS, false)?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_byte_buf(vec![1; self.choices.choose(BYTE_LENGTHS, false)?])
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value> {
        if name == RAW_JSON {
            return visitor.visit_map(MapDeserializer::new(std::iter::once((name, "1"))));
        }
        self.inside::<V, _>(|sampler| visitor.visit_newtype_struct(sampler))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = self.choices.choose(&[0, 1], false)?;
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, left: usize, visitor: V) -> Result<V::Value> {
        self.inside::<V, _>(|sampler| visitor.visit_seq(Elements { sampler, left }))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        no_entries(visitor)
    }

    // By position: `fields` lists aliases too, and by name each would be a duplicate.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.inside::<V, _>(|sampler| {
            let name = sampler.choices.choose(variants, true)?;
            visitor.visit_enum(Variant { sampler, name })
        })
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

struct Elements<'s, 'a> {
    sampler: &'s mut Sampler<'a>,
    left: usize,
}

impl<'de> SeqAccess<'de> for Elements<'_, '_> {
    type Error = Rejected;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some(left) = self.left.checked_sub(1) else {
            return Ok(None);
        };
        self.left = left;
        seed.deserialize(&mut *self.sampler).map(Some)
    }
}

struct Variant<'s, 'a> {
    sampler: &'s mut Sampler<'a>,
    name: &'static str,
}

impl<'de> EnumAccess<'de> for Variant<'_, '_> {
    type Error = Rejected;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<(T::Value, Self)> {
        let variant = seed.deserialize(BorrowedStrDeserializer::new(self.name))?;
        Ok((variant, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, '_> {
    type Error = Rejected;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value> {
        seed.deserialize(self.sampler)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.sampler.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        self.sampler.deserialize_tuple(fields.len(), visitor)
    }
}
