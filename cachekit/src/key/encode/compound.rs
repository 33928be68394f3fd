//! Values with members: lists in their own order, structs and maps sorted.

use std::fmt::Write;
use std::ops::Range;

use serde::ser::{self, Serialize};
use smallvec::SmallVec;

use super::{Encoded, Encoder, Unencodable};
use crate::key::text::{Text, write_escaped};

/// `[a,b]`
pub(in crate::key) struct Items<'a> {
    encoder: Encoder<'a>,
    separator: &'static str,
}

impl<'a> Items<'a> {
    pub(super) fn open(encoder: Encoder<'a>, name: &str) -> Encoded<Self> {
        Ok(Self {
            encoder: encoder.open(name, "[")?,
            separator: "",
        })
    }
}

macro_rules! items {
    ($($trait:ident::$method:ident),*) => {$(
        impl ser::$trait for Items<'_> {
            type Ok = ();
            type Error = Unencodable;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
                self.encoder.write(std::mem::replace(&mut self.separator, ","))?;
                self.encoder.member(value)
            }

            fn end(mut self) -> Encoded {
                self.encoder.write("]")
            }
        }
    )*};
}

items!(
    SerializeSeq::serialize_element,
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field
);

/// `(a=1,b=2)`. Sorted, so that neither a hasher nor the order of a struct's fields changes a key.
pub(in crate::key) struct Pairs<'a> {
    encoder: Encoder<'a>,
    written: SmallVec<[Pair; 12]>,
}

/// Where one `name=value` is in the text.
struct Pair {
    name: Range<usize>,
    end: usize,
}

impl<'a> Pairs<'a> {
    pub(super) fn open(encoder: Encoder<'a>, name: &str) -> Encoded<Self> {
        Ok(Self {
            encoder: encoder.open(name, "(")?,
            written: SmallVec::new(),
        })
    }

    fn position(&self) -> usize {
        self.encoder.out.as_str().len()
    }

    fn name(&mut self, write: impl FnOnce(&mut Encoder<'a>) -> Encoded) -> Encoded {
        if !self.written.is_empty() {
            self.encoder.write(",")?;
        }
        let start = self.position();
        write(&mut self.encoder)?;
        let end = self.position();
        let name = start..end;
        self.written.push(Pair { name, end });
        self.encoder.write("=")
    }

    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
        self.encoder.member(value)?;
        let end = self.position();
        self.written.last_mut().ok_or(Unencodable::Failed)?.end = end;
        Ok(())
    }

    fn close(mut self) -> Encoded {
        let text = self.encoder.out.as_str();
        let name = |pair: &Pair| &text[pair.name.clone()];
        if !self.written.is_sorted_by_key(name) {
            let start = self.written[0].name.start;
            // Stable, because the order of a repeated name's values may mean something.
            self.written.sort_by_key(name);
            let mut sorted = Text::new();
            let mut separator = "";
            for pair in &self.written {
                sorted.write_str(std::mem::replace(&mut separator, ","))?;
                sorted.write_str(&text[pair.name.start..pair.end])?;
            }
            self.encoder.out.truncate(start);
            self.encoder.write(sorted.as_str())?;
        }
        self.encoder.write(")")
    }
}

impl ser::SerializeMap for Pairs<'_> {
    type Ok = ();
    type Error = Unencodable;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Encoded {
        self.name(|encoder| encoder.member(key))
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
        self.value(value)
    }

    fn end(self) -> Encoded {
        self.close()
    }
}

macro_rules! fields {
    ($($trait:ident),*) => {$(
        impl ser::$trait for Pairs<'_> {
            type Ok = ();
            type Error = Unencodable;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Encoded {
                self.name(|encoder| Ok(write_escaped(encoder.out, name)?))?;
                self.value(value)
            }

            fn end(self) -> Encoded {
                self.close()
            }
        }
    )*};
}

fields!(SerializeStruct, SerializeStructVariant);
