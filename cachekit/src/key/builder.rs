//! Puts a template's literal text and its arguments together.

use std::collections::BTreeSet;
use std::fmt::Write;

use parking_lot::Mutex;
use serde::Serialize;

use super::encode::{Encoder, Unencodable};
use super::text::Text;
use super::{Key, UNUSABLE};

/// What `key!` expands to. Literal text must come from a parsed template.
pub struct KeyBuilder {
    text: Text,
    template: &'static str,
    failure: Option<Unencodable>,
}

impl KeyBuilder {
    /// Starts a key.
    #[inline]
    pub fn new(template: &'static str) -> Self {
        Self {
            text: Text::new(),
            template,
            failure: None,
        }
    }

    /// Appends literal text, then an argument.
    #[inline]
    pub fn slot<T: Serialize + ?Sized>(&mut self, before: &str, argument: &T) -> &mut Self {
        self.literal(before);
        if let Err(failure) = argument.serialize(Encoder::new(&mut self.text)) {
            self.fail(failure);
        }
        self
    }

    /// Appends the last literal text and makes the key.
    #[inline]
    pub fn finish(&mut self, tail: &str) -> Key {
        self.literal(tail);
        if let Some(failure) = self.failure {
            self.text = unusable(self.template, failure);
        }
        Key {
            text: self.text.fitted(),
            template: self.template,
        }
    }

    #[inline]
    pub(crate) fn literal(&mut self, text: &str) {
        if let Err(full) = self.text.write_str(text) {
            self.fail(full.into());
        }
    }

    pub(super) fn fail(&mut self, failure: Unencodable) {
        self.failure.get_or_insert(failure);
    }
}

#[cold]
fn unusable(template: &'static str, failure: Unencodable) -> Text {
    static WARNED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let first_time = WARNED.lock().insert(template);
    if first_time {
        tracing::warn!(
            target: "cachekit",
            template,
            "a key cannot be built, so the call goes around the cache: {failure}"
        );
    }
    let mut text = Text::new();
    _ = text.write_str(UNUSABLE);
    text
}
