//! MessagePack to values, in bounded stack and in memory linear in the input.

use std::marker::PhantomData;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess,
    Visitor,
};

use super::MAX_DEPTH;
use super::wire::{Item, Names, Reader, Rejected, Result};

/// What `serde_json` calls a `RawValue`. It writes one as a struct with one field of that name.
pub(super) const RAW_JSON: &str = "$serde_json::private::RawValue";

/// How a type asks to be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// As a scalar, a tuple or a struct.
    Fixed,
    /// As a struct around one value, whose type it does not name.
    Newtype,
    /// As a list or a map of any length.
    Collection,
    /// As whatever comes next.
    Any,
    /// Into serde's own buffer, for `flatten`.
    Buffered,
}

/// Is told the types that a value is made of. `()` ignores them, at no cost.
pub(super) trait Meter {
    /// The next item becomes a `T`.
    fn expect<T>(&mut self) {}
    /// The same, as an element, a key or a value of the open collection.
    fn element<T>(&mut self) {}
    /// A visitor that makes a `T` is about to read the next item.
    fn visit<T>(&mut self, _: Layout) {}
    fn text(&mut self, _len: usize) {}

    type Open: Default;
    fn open(&mut self) -> Self::Open {
        Self::Open::default()
    }
    fn close(&mut self, _: Self::Open, _len: usize, _is_map: bool) {}
}

impl Meter for () {
    type Open = ();
}

pub(super) struct Decoder<'de, M> {
    meter: M,
    reader: Reader<'de>,
    readable: bool,
    levels_left: usize,
    latest_struct: &'static str,
    met_hidden_shape: bool,
}

impl<'de, M: Meter> Decoder<'de, M> {
    pub fn new(bytes: &'de [u8], readable: bool, meter: M) -> Self {
        Self {
            meter,
            reader: Reader::new(bytes),
            readable,
            levels_left: MAX_DEPTH,
            latest_struct: "",
            met_hidden_shape: false,
        }
    }

    pub fn is_at_end(&self) -> bool {
        self.reader.rest.is_empty()
    }

    /// Whether some part was read in a way that the fingerprint cannot see into.
    pub fn met_hidden_shape(&self) -> bool {
        self.met_hidden_shape
    }

    #[inline]
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.levels_left = self.levels_left.checked_sub(1).ok_or(Rejected)?;
        let value = read(self);
        self.levels_left += 1;
        value
    }

    /// `fields` is `None` for a list, and empty for a map that is not a struct.
    #[inline]
    fn collection<T>(
        &mut self,
        len: usize,
        fields: Option<Names>,
        visit: impl FnOnce(&mut Elements<'_, 'de, M>) -> Result<T>,
    ) -> Result<T> {
        self.nested(|decoder| {
            let open = decoder.meter.open();
            let mut elements = Elements {
                decoder,
                left: len,
                fields: fields.unwrap_or_default(),
            };
            let value = visit(&mut elements)?;
            elements.decoder.meter.close(open, len, fields.is_some());
            (elements.left == 0).then_some(value).ok_or(Rejected)
        })
    }

    #[inline]
    fn visit<V: Visitor<'de>>(
        &mut self,
        layout: Layout,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.meter.visit::<V::Value>(layout);
        let item = match self.reader.short_map() {
            Some(len) => Item::Map(len),
            None => self.reader.item()?,
        };
        match item {
            Item::Nil => visitor.visit_unit(),
            Item::Bool(value) => visitor.visit_bool(value),
            Item::Unsigned(value) => visitor.visit_u64(value),
            Item::Signed(value) => visitor.visit_i64(value),
            Item::F32(value) => visitor.visit_f32(value),
            Item::F64(value) => visitor.visit_f64(value),
            Item::Text(bytes) => {
                self.meter.text(bytes.len());
                visitor.visit_borrowed_str(utf8(bytes)?)
            }
            Item::Binary(bytes) => {
                self.meter.text(bytes.len());
                visitor.visit_borrowed_bytes(bytes)
            }
            Item::Array(len) => self.collection(len, None, |items| visitor.visit_seq(items)),
            Item::Map(len) => self.collection(len, Some(fields), |items| visitor.visit_map(items)),
        }
    }

    #[inline(never)]
    fn visit_unusual<V: Visitor<'de>>(
        &mut self,
        layout: Layout,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.visit(layout, fields, visitor)
    }

    fn wide_integer<T>(&mut self) -> Result<[u8; 16]> {
        self.meter.visit::<T>(Layout::Fixed);
        match self.reader.item()? {
            Item::Binary(bytes) => bytes.try_into().map_err(|_| Rejected),
            _ => Err(Rejected),
        }
    }
}

#[inline]
fn utf8(bytes: &[u8]) -> Result<&str> {
    simdutf8::basic::from_utf8(bytes).map_err(|_| Rejected)
}

macro_rules! forward_to_visit {
    ($layout:path: $($method:ident($($unused:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $unused,)* visitor: V) -> Result<V::Value> {
            self.visit($layout, &[], visitor)
        }
    )*};
}

/// Tries a type's usual form first, which is small enough to inline.
macro_rules! usually {
    ($read:ident => $visit:ident: $($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.reader.$read() {
                Some(value) => {
                    self.meter.visit::<V::Value>(Layout::Fixed);
                    visitor.$visit(value)
                }
                None => self.visit_unusual(Layout::Fixed, &[], visitor),
            }
        }
    )*};
}

impl<'de, M: Meter> Deserializer<'de> for &mut Decoder<'de, M> {
    type Error = Rejected;

    forward_to_visit!(Layout::Collection: deserialize_seq() deserialize_map());

    forward_to_visit! {
        Layout::Fixed:
        deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_bytes() deserialize_byte_buf()
        deserialize_unit() deserialize_tuple(usize) deserialize_tuple_struct(&'static str, usize)
    }

    usually!(boolean => visit_bool: deserialize_bool);

    usually! {
        unsigned => visit_u64:
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some(text) = self.reader.short_text() else {
            return self.visit_unusual(Layout::Fixed, &[], visitor);
        };
        self.meter.visit::<V::Value>(Layout::Fixed);
        self.meter.text(text.len());
        visitor.visit_borrowed_str(utf8(text)?)
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    // `flatten`, untagged and internally tagged enums come this way.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.met_hidden_shape = true;
        self.visit(Layout::Any, &[], visitor)
    }

    // Only a struct with `flatten` asks the decoder for its fields' names.
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.met_hidden_shape = true;
        self.visit(Layout::Buffered, &[], visitor)
    }

    serde::forward_to_deserialize_any!(ignored_any);

    fn deserialize_i128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i128(i128::from_be_bytes(self.wide_integer::<V::Value>()?))
    }

    fn deserialize_u128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_u128(u128::from_be_bytes(self.wide_integer::<V::Value>()?))
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.meter.visit::<V::Value>(Layout::Fixed);
        if self.reader.skip_nil() {
            return visitor.visit_none();
        }
        self.nested(|decoder| visitor.visit_some(decoder))
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.meter.visit::<V::Value>(Layout::Fixed);
        match self.reader.item()? {
            Item::Array(0) => visitor.visit_unit(),
            _ => Err(Rejected),
        }
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value> {
        if name == RAW_JSON {
            return self.visit(Layout::Fixed, &[RAW_JSON], visitor);
        }
        self.meter.visit::<V::Value>(Layout::Newtype);
        self.nested(|decoder| visitor.visit_newtype_struct(decoder))
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.latest_struct = name;
        self.visit(Layout::Fixed, fields, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value> {
        // An adjacently tagged enum is a struct whose tag is an enum of the same name.
        self.met_hidden_shape |= name == self.latest_struct;
        self.meter.visit::<V::Value>(Layout::Fixed);
        if let Some(variant) = (variants.iter().take(8)).find(|it| self.reader.skip_name(it)) {
            return visitor.visit_enum(BorrowedStrDeserializer::new(variant));
        }
        match self.reader.item()? {
            Item::Text(variant) => visitor.visit_enum(BorrowedStrDeserializer::new(utf8(variant)?)),
            Item::Map(1) => self.nested(|decoder| visitor.visit_enum(decoder)),
            _ => Err(Rejected),
        }
    }

    fn is_human_readable(&self) -> bool {
        self.readable
    }
}

struct Elements<'a, 'de, M> {
    decoder: &'a mut Decoder<'de, M>,
    left: usize,
    /// The struct's fields that have not been seen yet, in their declared order.
    fields: Names,
}

impl<'de, M: Meter> Elements<'_, 'de, M> {
    #[inline(never)]
    fn next_key_of_map<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.next_element_seed(seed)
    }

    /// Reads the name of a field that is not the next one.
    #[inline(never)]
    fn other_field(&mut self) -> Result<&'de str> {
        let reader = &mut self.decoder.reader;
        if let Some(index) = self.fields.iter().position(|name| reader.skip_name(name)) {
            let name = self.fields[index];
            self.fields = &self.fields[index + 1..];
            return Ok(name);
        }
        match reader.item()? {
            Item::Text(name) => utf8(name),
            _ => Err(Rejected),
        }
    }
}

impl<'de, M: Meter> SeqAccess<'de> for Elements<'_, 'de, M> {
    type Error = Rejected;

    #[inline]
    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        self.decoder.meter.element::<T::Value>();
        seed.deserialize(&mut *self.decoder).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de, M: Meter> MapAccess<'de> for Elements<'_, 'de, M> {
    type Error = Rejected;

    #[inline(always)]
    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        let name = match self.fields {
            _ if self.left == 0 => return Ok(None),
            [] => return self.next_key_of_map(seed),
            // Fields nearly always come in order, and a name that we know needs no UTF-8 check.
            [next, later @ ..] if self.decoder.reader.skip_name(next) => {
                self.fields = later;
                next
            }
            _ => self.other_field()?,
        };
        self.left -= 1;
        seed.deserialize(BorrowedStrDeserializer::new(name))
            .map(Some)
    }

    #[inline(always)]
    fn next_key<K: Deserialize<'de>>(&mut self) -> Result<Option<K>> {
        self.next_key_seed(PhantomData)
    }

    #[inline]
    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value> {
        self.decoder.meter.element::<T::Value>();
        seed.deserialize(&mut *self.decoder)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de, M: Meter> EnumAccess<'de> for &mut Decoder<'de, M> {
    type Error = Rejected;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<(T::Value, Self)> {
        let Item::Text(name) = self.reader.item()? else {
            return Err(Rejected);
        };
        let variant = seed.deserialize(BorrowedStrDeserializer::new(utf8(name)?))?;
        Ok((variant, self))
    }
}

impl<'de, M: Meter> VariantAccess<'de> for &mut Decoder<'de, M> {
    type Error = Rejected;

    fn unit_variant(self) -> Result<()> {
        Err(Rejected)
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value> {
        self.meter.expect::<T::Value>();
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.visit(Layout::Fixed, &[], visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        self.visit(Layout::Fixed, fields, visitor)
    }
}
