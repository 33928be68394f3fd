//! A deserializer that leads a type down one path, and notes what it asks for there.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::sample::Sampler;
use super::{Finding, Shape, Step};
use crate::value::wire::{Names, Rejected, Result};

pub(super) struct Probe<'a> {
    path: &'a mut [Step],
    finding: &'a mut Option<Finding>,
}

impl<'a> Probe<'a> {
    pub fn new(path: &'a mut [Step], finding: &'a mut Option<Finding>) -> Self {
        Self { path, finding }
    }

    /// Takes the next step. At the end of the path, notes `shape` and fails.
    fn enter<V>(self, shape: Shape) -> Result<Inside<'a>> {
        let Some((step, path)) = self.path.split_first_mut() else {
            let visitor = typeid::of::<V>();
            self.finding.get_or_insert(Finding { shape, visitor });
            return Err(Rejected);
        };
        let (name, samples_left, sampler) = match step {
            Step::Name(name) => (Some(*name), 0, None),
            Step::Position(position, choices) => (None, *position, Some(choices.sampler())),
        };
        Ok(Inside {
            name,
            samples_left,
            sampler,
            onward: Some(Self::new(path, self.finding)),
        })
    }

    fn scalar<T>(self, kind: &'static str) -> Result<T> {
        self.enter::<()>(Shape::Scalar(kind)).and(Err(Rejected))
    }
}

macro_rules! scalars {
    ($($method:ident($($unused:ty)?) => $kind:literal,)*) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $unused,)? _: V) -> Result<V::Value> {
            self.scalar($kind)
        }
    )*};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Rejected;

    scalars! {
        deserialize_any() => "any",
        deserialize_ignored_any() => "any",
        deserialize_identifier() => "name",
        deserialize_bool() => "bool",
        deserialize_char() => "char",
        deserialize_i8() => "i8",
        deserialize_i16() => "i16",
        deserialize_i32() => "i32",
        deserialize_i64() => "i64",
        deserialize_i128() => "i128",
        deserialize_u8() => "u8",
        deserialize_u16() => "u16",
        deserialize_u32() => "u32",
        deserialize_u64() => "u64",
        deserialize_u128() => "u128",
        deserialize_f32() => "f32",
        deserialize_f64() => "f64",
        deserialize_str() => "text",
        deserialize_string() => "text",
        deserialize_bytes() => "bytes",
        deserialize_byte_buf() => "bytes",
        deserialize_unit() => "unit",
        deserialize_unit_struct(&'static str) => "unit struct",
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self.enter::<V>(Shape::Wrapper("option"))?.onward()?)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self.enter::<V>(Shape::Wrapper("newtype"))?.onward()?)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(self.enter::<V>(Shape::Wrapper("sequence"))?)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(self.enter::<V>(Shape::Tuple(len))?)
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
        visitor.visit_map(self.enter::<V>(Shape::Map)?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_map(self.enter::<V>(Shape::Struct(fields))?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(self.enter::<V>(Shape::Enum(variants))?)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The contents of a container: a name or some samples, and then the rest of the path.
struct Inside<'a> {
    name: Option<&'static str>,
    samples_left: usize,
    sampler: Option<Sampler<'a>>,
    onward: Option<Probe<'a>>,
}

impl<'a> Inside<'a> {
    fn onward(&mut self) -> Result<Probe<'a>> {
        self.onward.take().ok_or(Rejected)
    }

    fn next<'de, T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value> {
        if let Some(name) = self.name.take() {
            return seed.deserialize(BorrowedStrDeserializer::new(name));
        }
        match &mut self.sampler {
            Some(sampler) if self.samples_left > 0 => {
                self.samples_left -= 1;
                seed.deserialize(sampler)
            }
            _ => seed.deserialize(self.onward()?),
        }
    }
}

impl<'de> SeqAccess<'de> for Inside<'_> {
    type Error = Rejected;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        self.next(seed).map(Some)
    }
}

impl<'de> MapAccess<'de> for Inside<'_> {
    type Error = Rejected;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.next(seed).map(Some)
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value> {
        self.next(seed)
    }

    // Maps ask for a key and its value at once, so the value can be reached with no sample key.
    fn next_entry_seed<K: DeserializeSeed<'de>, T: DeserializeSeed<'de>>(
        &mut self,
        key: K,
        value: T,
    ) -> Result<Option<(K::Value, T::Value)>> {
        if self.samples_left == 0 {
            self.next(key)?;
        }
        value.deserialize(self.onward()?).and(Err(Rejected))
    }
}

impl<'de, 'a> EnumAccess<'de> for Inside<'a> {
    type Error = Rejected;
    type Variant = Probe<'a>;

    fn variant_seed<T: DeserializeSeed<'de>>(mut self, seed: T) -> Result<(T::Value, Probe<'a>)> {
        Ok((self.next(seed)?, self.onward()?))
    }
}

impl<'de> VariantAccess<'de> for Probe<'_> {
    type Error = Rejected;

    fn unit_variant(self) -> Result<()> {
        self.scalar("unit variant")
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}
