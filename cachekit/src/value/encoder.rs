//! Values to MessagePack, stopping as soon as a limit is passed.

use std::fmt::Display;

use rmp::Marker;
use rmp::encode::{self as put, ByteBuf};
use serde::ser::{self, Serialize, Serializer};

use super::wire::NIL;
use super::{MAX_DEPTH, READABLE, Unstorable};
use Container::{Array, Map};

type Result<T = ()> = std::result::Result<T, Unstorable>;

impl ser::Error for Unstorable {
    fn custom<T: Display>(_: T) -> Self {
        Self::Unserializable
    }
}

pub(super) struct Encoder<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    limit: usize,
    readable: bool,
    depth: usize,
}

impl<'a> Encoder<'a> {
    pub fn write(
        value: &impl Serialize,
        readable: bool,
        limit: usize,
        out: &'a mut Vec<u8>,
    ) -> Result {
        let mut encoder = Self {
            start: out.len(),
            out,
            // MessagePack's lengths have 32 bits.
            limit: limit.min(u32::MAX as usize),
            readable,
            depth: 0,
        };
        if readable {
            encoder.out.push(READABLE);
        }
        value.serialize(&mut encoder)?;
        encoder.ensure_room(0)
    }

    #[inline]
    fn ensure_room(&self, bytes: usize) -> Result {
        if (self.out.len() - self.start).saturating_add(bytes) > self.limit {
            return Err(Unstorable::TooLarge(self.limit));
        }
        Ok(())
    }

    #[inline]
    fn descend(&mut self) -> Result {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Unstorable::TooDeep);
        }
        Ok(())
    }

    #[inline]
    fn nested(&mut self, value: &(impl Serialize + ?Sized)) -> Result {
        self.descend()?;
        value.serialize(&mut *self)?;
        self.depth -= 1;
        Ok(())
    }

    fn variant(&mut self, name: &str) -> Result {
        written(put::write_map_len(self.out, 1))?;
        self.serialize_str(name)
    }

    #[inline]
    fn open(&mut self, container: Container, len: Option<usize>) -> Result<Collection<'_, 'a>> {
        let declared = len.unwrap_or(0);
        self.ensure_room(declared)?;
        let outer_depth = self.depth;
        self.descend()?;
        let header_start = self.out.len();
        container.write_header(self.out, declared)?;
        Ok(Collection {
            header: header_start..self.out.len(),
            encoder: self,
            container,
            declared,
            count: 0,
            outer_depth,
        })
    }

    fn open_variant(
        &mut self,
        name: &str,
        container: Container,
        len: usize,
    ) -> Result<Collection<'_, 'a>> {
        self.variant(name)?;
        self.descend()?;
        let mut collection = self.open(container, Some(len))?;
        collection.outer_depth -= 1;
        Ok(collection)
    }
}

/// Writing to memory cannot fail, though `rmp`'s signatures allow it.
#[inline]
fn written<T, E>(outcome: std::result::Result<T, E>) -> Result {
    outcome.map(drop).map_err(|_| Unstorable::Unserializable)
}

macro_rules! scalars {
    ($($method:ident($type:ty) => $write:ident,)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result {
            written(put::$write(self.out, value.into()))
        }
    )*};
}

macro_rules! compounds {
    ($($method:ident($($parameter:tt)*) => $open:ident $arguments:tt,)*) => {$(
        #[inline]
        fn $method(self, $($parameter)*) -> Result<Collection<'e, 'a>> {
            self.$open $arguments
        }
    )*};
}

impl<'e, 'a> Serializer for &'e mut Encoder<'a> {
    type Ok = ();
    type Error = Unstorable;
    type SerializeSeq = Collection<'e, 'a>;
    type SerializeTuple = Collection<'e, 'a>;
    type SerializeTupleStruct = Collection<'e, 'a>;
    type SerializeTupleVariant = Collection<'e, 'a>;
    type SerializeMap = Collection<'e, 'a>;
    type SerializeStruct = Collection<'e, 'a>;
    type SerializeStructVariant = Collection<'e, 'a>;

    scalars! {
        serialize_bool(bool) => write_bool,
        serialize_i8(i8) => write_sint,
        serialize_i16(i16) => write_sint,
        serialize_i32(i32) => write_sint,
        serialize_i64(i64) => write_sint,
        serialize_u8(u8) => write_uint,
        serialize_u16(u16) => write_uint,
        serialize_u32(u32) => write_uint,
        serialize_u64(u64) => write_uint,
        serialize_f32(f32) => write_f32,
        serialize_f64(f64) => write_f64,
    }

    fn serialize_i128(self, value: i128) -> Result {
        self.serialize_bytes(&value.to_be_bytes())
    }

    fn serialize_u128(self, value: u128) -> Result {
        self.serialize_bytes(&value.to_be_bytes())
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result {
        self.ensure_room(value.len())?;
        // Inline, since the names of fields are constants.
        if let Ok(len @ ..32) = u8::try_from(value.len()) {
            self.out.push(Marker::FixStr(len).to_u8());
            self.out.extend_from_slice(value.as_bytes());
            return Ok(());
        }
        written(put::write_str(self.out, value))
    }

    fn serialize_bytes(self, value: &[u8]) -> Result {
        self.ensure_room(value.len())?;
        written(put::write_bin(self.out, value))
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        let start = self.out.len();
        self.nested(value)?;
        match self.out.get(start) {
            Some(&NIL) => Err(Unstorable::SomeOfNothing),
            _ => Ok(()),
        }
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        self.out.push(NIL);
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        Array.write_header(self.out, 0)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result {
        self.nested(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result {
        self.variant(variant)?;
        self.nested(value)
    }

    compounds! {
        serialize_seq(len: Option<usize>) => open(Array, len),
        serialize_tuple(len: usize) => open(Array, Some(len)),
        serialize_tuple_struct(_: &str, len: usize) => open(Array, Some(len)),
        serialize_tuple_variant(_: &str, _: u32, name: &str, len: usize) => open_variant(name, Array, len),
        serialize_map(len: Option<usize>) => open(Map, len),
        serialize_struct(_: &str, len: usize) => open(Map, Some(len)),
        serialize_struct_variant(_: &str, _: u32, name: &str, len: usize) => open_variant(name, Map, len),
    }

    fn is_human_readable(&self) -> bool {
        self.readable
    }
}

#[derive(Clone, Copy)]
enum Container {
    Array,
    Map,
}

impl Container {
    #[inline]
    fn write_header(self, out: &mut impl put::RmpWrite, len: usize) -> Result {
        let len = u32::try_from(len).map_err(|_| Unstorable::Unserializable)?;
        written(match self {
            Self::Array => put::write_array_len(out, len),
            Self::Map => put::write_map_len(out, len),
        })
    }
}

pub(super) struct Collection<'e, 'a> {
    encoder: &'e mut Encoder<'a>,
    container: Container,
    header: std::ops::Range<usize>,
    declared: usize,
    count: usize,
    outer_depth: usize,
}

impl Collection<'_, '_> {
    #[inline]
    fn element(&mut self, value: &(impl Serialize + ?Sized)) -> Result {
        self.count += 1;
        value.serialize(&mut *self.encoder)?;
        self.encoder.ensure_room(0)
    }

    #[inline]
    fn close(self) -> Result {
        self.encoder.depth = self.outer_depth;
        if self.count != self.declared {
            let mut header = ByteBuf::new();
            self.container.write_header(&mut header, self.count)?;
            self.encoder.out.splice(self.header, header.into_vec());
        }
        Ok(())
    }
}

macro_rules! collections {
    ($($trait:ident::$method:ident($($name:ident)?),)*) => {$(
        impl ser::$trait for Collection<'_, '_> {
            type Ok = ();
            type Error = Unstorable;

            #[inline]
            fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($name: &'static str,)?
                value: &T,
            ) -> Result {
                $(self.encoder.serialize_str($name)?;)?
                self.element(value)
            }

            #[inline]
            fn end(self) -> Result {
                self.close()
            }
        }
    )*};
}

collections! {
    SerializeSeq::serialize_element(),
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(name),
    SerializeStructVariant::serialize_field(name),
}

impl ser::SerializeMap for Collection<'_, '_> {
    type Ok = ();
    type Error = Unstorable;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
        key.serialize(&mut *self.encoder)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.element(value)
    }

    fn end(self) -> Result {
        self.close()
    }
}
