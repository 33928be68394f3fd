//! Puts a template's literal text and its arguments together.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::Serialize;

use super::encode::{Encoder, Unencodable};
use super::text::Text;
use super::{Key, UNUSABLE};
use crate::once_map::OnceMap;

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
        if let Err(failure) = Encoder::new(&mut self.text).encode(argument) {
            self.fail(failure);
        }
        self
    }

    /// Appends the last literal text and makes the key.
    #[inline(always)]
    pub fn finish(&mut self, tail: &str) -> Key {
        self.literal(tail);
        if self.failure.is_some() || self.text.is_unusual() {
            self.settle();
        }
        Key {
            text: self.text.inline,
            template: self.template,
        }
    }

    #[cold]
    fn settle(&mut self) {
        if let Some(failure) = self.failure {
            self.text = unusable(self.template, failure);
        } else if self.text.has_padded_decimal {
            warn_of_padded_decimal(self.template);
        }
        self.text.fit();
    }

    #[inline(always)]
    pub(crate) fn literal(&mut self, text: &str) {
        if let Err(full) = self.text.write_str(text) {
            self.fail(full.into());
        }
    }

    pub(super) fn fail(&mut self, failure: Unencodable) {
        self.failure.get_or_insert(failure);
    }
}

type Templates = OnceMap<&'static str, AtomicBool>;

/// Adds `template`. It takes no lock, because every later call with that template comes here too.
fn is_new(seen: &Templates, template: &'static str) -> bool {
    let is_seen = seen.get_or_insert_with(template, AtomicBool::default);
    !is_seen.load(Relaxed) && !is_seen.swap(true, Relaxed)
}

// Trimming the zeros would change the key's text, and releases would miss each other's entries.
#[cold]
fn warn_of_padded_decimal(template: &'static str) {
    static WARNED: Templates = OnceMap::new();
    if is_new(&WARNED, template) {
        tracing::warn!(
            target: "cachekit",
            template,
            "a key holds a decimal with trailing zeros, so an equal one can name another entry: pass it through `normalize()` in every reader and writer"
        );
    }
}

#[cold]
fn unusable(template: &'static str, failure: Unencodable) -> Text {
    static WARNED: Templates = OnceMap::new();
    if is_new(&WARNED, template) {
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
