//! Writes one argument into a key, through its `Serialize`.
//!
//! `docs/attributes.md` lists the text of each kind of value. Text is escaped, so all punctuation
//! is the encoder's own, and values of one type that serialize differently make different keys.

mod compound;

use std::any::type_name;
use std::fmt::{self, Display, Write};

use serde::ser::{self, Serialize, SerializeSeq, Serializer};

use super::text::{Text, write_escaped};
use compound::{Items, Pairs};

/// Every character that the encoder writes besides plain text and escapes.
pub(super) const PUNCTUATION: &str = "'~![](),=";
/// How deeply an argument's values may nest.
const MAX_DEPTH: u8 = 128;

/// Why an argument cannot be part of a key. It never holds the argument's own text.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Unencodable {
    #[error("an argument's `Serialize` failed")]
    Failed,
    #[error("an argument holds a set with no fixed order; use a `BTreeSet`")]
    Unordered,
    #[error("an argument nests more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("the arguments make more than 16 MiB of text")]
    TooLong,
    #[error("the template was not given one value per placeholder")]
    ValueCount,
}

impl ser::Error for Unencodable {
    fn custom<T: Display>(_: T) -> Self {
        Self::Failed
    }
}

impl From<fmt::Error> for Unencodable {
    fn from(_: fmt::Error) -> Self {
        Self::TooLong
    }
}

type Encoded<T = ()> = Result<T, Unencodable>;

pub(super) struct Encoder<'a> {
    out: &'a mut Text,
    /// Every enclosing value, those that write nothing included.
    depth: u8,
    /// Whether this value is inside brackets.
    enclosed: bool,
    /// The `Some`s directly around this value.
    somes: u8,
    /// Whether this value's type is named like a decimal.
    is_decimal: bool,
}

impl<'a> Encoder<'a> {
    #[inline]
    pub(super) fn new(out: &'a mut Text) -> Self {
        Self {
            out,
            depth: 0,
            enclosed: false,
            somes: 0,
            is_decimal: false,
        }
    }

    #[inline]
    pub(super) fn encode<T: Serialize + ?Sized>(mut self, value: &T) -> Encoded {
        self.is_decimal = type_name::<T>().ends_with("Decimal");
        value.serialize(self)
    }

    #[inline]
    fn deeper(mut self) -> Encoded<Self> {
        if self.depth == MAX_DEPTH {
            return Err(Unencodable::TooDeep);
        }
        self.depth += 1;
        Ok(self)
    }

    /// Writes a variant's name, if there is one, and an opening bracket.
    fn open(mut self, name: &str, bracket: &str) -> Encoded<Self> {
        write_escaped(self.out, name)?;
        self.write(bracket)?;
        self.deeper()
    }

    /// Writes a value between the brackets that this encoder has opened.
    fn member<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
        let inside = Encoder {
            depth: self.depth,
            enclosed: true,
            ..Encoder::new(self.out)
        };
        inside.encode(value)
    }

    #[inline]
    fn write(&mut self, text: &str) -> Encoded {
        Ok(self.out.write_str(text)?)
    }

    fn float(mut self, value: impl Display, is_whole: bool) -> Encoded {
        write!(self.out, "{value}")?;
        self.write(if is_whole { ".0" } else { "" })
    }
}

/// Whether a collection's equal values can iterate in different orders. Serde tells a set from a
/// list by nothing but the type that it passes to `collect_seq`.
fn is_unordered<Collection>() -> bool {
    let name = type_name::<Collection>();
    let outermost = name.split_once('<').map_or(name, |(outer, _)| outer);
    outermost.ends_with("HashSet") || outermost.ends_with("BinaryHeap")
}

macro_rules! integers {
    ($($method:ident: $type:ty),*) => {$(
        #[inline]
        fn $method(mut self, value: $type) -> Encoded {
            self.write(itoa::Buffer::new().format(value))
        }
    )*};
}

macro_rules! compounds {
    ($($method:ident($($parameter:tt)*) => $compound:ident($name:expr),)*) => {$(
        fn $method(self, $($parameter)*) -> Encoded<$compound<'a>> {
            $compound::open(self, $name)
        }
    )*};
}

impl<'a> Serializer for Encoder<'a> {
    type Ok = ();
    type Error = Unencodable;
    type SerializeSeq = Items<'a>;
    type SerializeTuple = Items<'a>;
    type SerializeTupleStruct = Items<'a>;
    type SerializeTupleVariant = Items<'a>;
    type SerializeMap = Pairs<'a>;
    type SerializeStruct = Pairs<'a>;
    type SerializeStructVariant = Pairs<'a>;

    integers!(serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64, serialize_i128: i128);
    integers!(serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64, serialize_u128: u128);

    fn serialize_bool(mut self, value: bool) -> Encoded {
        self.write(if value { "true" } else { "false" })
    }

    fn serialize_f32(self, value: f32) -> Encoded {
        self.float(value, value.fract() == 0.0)
    }

    fn serialize_f64(self, value: f64) -> Encoded {
        self.float(value, value.fract() == 0.0)
    }

    fn serialize_char(self, value: char) -> Encoded {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(mut self, value: &str) -> Encoded {
        if self.is_decimal && value.ends_with('0') && value.contains('.') {
            self.out.has_padded_decimal = true;
        }
        if !self.enclosed && !value.is_empty() {
            return Ok(write_escaped(self.out, value)?);
        }
        self.write("'")?;
        write_escaped(self.out, value)?;
        self.write("'")
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Encoded {
        let mut text = Text::new();
        write!(text, "{value}").map_err(|_| Unencodable::Failed)?;
        self.serialize_str(text.as_str())
    }

    // As a list, so that `Bytes`, `Vec<u8>` and `[u8; N]` agree.
    fn serialize_bytes(self, value: &[u8]) -> Encoded {
        self.collect_seq(value)
    }

    fn serialize_none(mut self) -> Encoded {
        (0..=self.somes).try_for_each(|_| self.write("~"))
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Encoded {
        self.somes += 1;
        self.deeper()?.encode(value)
    }

    fn serialize_unit(self) -> Encoded {
        self.serialize_unit_struct("")
    }

    fn serialize_unit_struct(mut self, name: &'static str) -> Encoded {
        self.write("!")?;
        Ok(write_escaped(self.out, name)?)
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Encoded {
        self.serialize_str(variant)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Encoded {
        self.deeper()?.encode(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Encoded {
        let mut inside = self.open(variant, "(")?;
        inside.member(value)?;
        inside.write(")")
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, collection: I) -> Encoded {
        if is_unordered::<I>() {
            return Err(Unencodable::Unordered);
        }
        let mut items = Items::open(self, "")?;
        for item in collection {
            items.serialize_element(&item)?;
        }
        items.end()
    }

    compounds! {
        serialize_seq(_: Option<usize>) => Items(""),
        serialize_tuple(_: usize) => Items(""),
        serialize_tuple_struct(_: &str, _: usize) => Items(""),
        serialize_tuple_variant(_: &str, _: u32, variant: &str, _: usize) => Items(variant),
        serialize_map(_: Option<usize>) => Pairs(""),
        serialize_struct(_: &str, _: usize) => Pairs(""),
        serialize_struct_variant(_: &str, _: u32, variant: &str, _: usize) => Pairs(variant),
    }
}
