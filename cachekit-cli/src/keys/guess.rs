//! Guesses templates from keys, since Redis holds only the keys.
//!
//! A segment is taken for a placeholder if it looks like a value, or if too many different ones
//! follow the same start. The result does not depend on the order of the keys.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::Serialize;

const PLACEHOLDER: &str = "{_}";
/// The most different words at the start of a key, and after any one start.
const MOST_FIRST_WORDS: usize = 1000;
const MOST_LATER_WORDS: usize = 20;
/// Any further segments count as one. With the limits above, this bounds the tree.
const MOST_SEGMENTS: usize = 12;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Usage {
    pub keys: u64,
    pub bytes: u64,
    pub largest_bytes: u64,
}

impl Usage {
    pub fn of_one_key(bytes: u64) -> Self {
        Self {
            keys: 1,
            bytes,
            largest_bytes: bytes,
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.keys += other.keys;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.largest_bytes = self.largest_bytes.max(other.largest_bytes);
    }
}

/// A tree with one level for each segment.
#[derive(Default)]
pub struct GuessedTemplates {
    /// Of the keys that end here.
    usage: Usage,
    next: BTreeMap<String, Self>,
    /// Whether the next segment has had too many words, so that all count as a placeholder.
    next_varies: bool,
}

impl GuessedTemplates {
    pub fn add(&mut self, key: &str, usage: Usage) {
        let mut branch = Self {
            usage,
            ..Self::default()
        };
        for segment in segments(key).into_iter().rev() {
            let next = [(generalize(segment), branch)].into();
            branch = Self {
                next,
                ..Self::default()
            };
        }
        self.merge(branch, MOST_FIRST_WORDS);
    }

    pub fn into_list(self) -> Vec<(String, Usage)> {
        let mut list = Vec::new();
        for (segment, branch) in self.next {
            if branch.usage.keys > 0 {
                list.push((segment.clone(), branch.usage));
            }
            let longer = branch.into_list().into_iter();
            list.extend(longer.map(|(rest, usage)| (format!("{segment}:{rest}"), usage)));
        }
        list
    }

    fn merge(&mut self, other: Self, most_words: usize) {
        self.usage += other.usage;
        for (segment, branch) in other.next {
            self.next
                .entry(segment)
                .or_default()
                .merge(branch, MOST_LATER_WORDS);
        }
        self.next_varies |= other.next_varies || self.next.len() > most_words;
        if self.next_varies {
            let mut merged = self.next.remove(PLACEHOLDER).unwrap_or_default();
            for branch in std::mem::take(&mut self.next).into_values() {
                merged.merge(branch, MOST_LATER_WORDS);
            }
            self.next.insert(PLACEHOLDER.into(), merged);
        }
    }
}

/// A function's path, as in the default key `shop::prices::find:42`, is one segment.
fn segments(key: &str) -> Vec<&str> {
    let last_name = key.rfind("::").map_or(0, |index| index + 2);
    let mut segments: Vec<_> = key[last_name..].splitn(MOST_SEGMENTS, ':').collect();
    if let Some(first) = segments.first_mut() {
        *first = &key[..last_name + first.len()];
    }
    segments
}

/// Replaces a number, a UUID, a hash, an email address, or text that no template can hold.
fn generalize(segment: &str) -> String {
    let is_all = |allowed: fn(u8) -> bool| segment.bytes().all(allowed);
    let is_a_value = is_all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte))
        || (segment.len() >= 16 && is_all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
        || !is_all(|byte| byte.is_ascii_alphanumeric() || b"-_.+/:".contains(&byte));
    if is_a_value {
        return PLACEHOLDER.into();
    }
    // `page-2` ends with a number, and `v2` is a word.
    match segment.trim_end_matches(|c: char| c.is_ascii_digit()) {
        word if word != segment && word.ends_with(['-', '_', '/']) => {
            format!("{word}{PLACEHOLDER}")
        }
        _ => segment.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_are_guessed_alike_in_any_order() {
        let mut keys: Vec<_> = [
            "product:1",
            "product:-2.5",
            "product:featured",
            "page-2",
            "v2:order:67e55044-10b1-426f-9247-bb680e5fe0c8",
            "search:(text='a%20b')",
            "shop::prices::find:42",
            "user:7",
        ]
        .map(String::from)
        .into();
        for name in 'a'..='z' {
            keys.extend([format!("user:{name}"), format!("user:{name}:posts")]);
        }
        for seed in 0..20 {
            fastrand::Rng::with_seed(seed).shuffle(&mut keys);
            let mut templates = GuessedTemplates::default();
            for key in &keys {
                templates.add(key, Usage::of_one_key(1));
            }
            let list = templates.into_list().into_iter();
            let list: Vec<_> = list
                .map(|(text, usage)| format!("{} {text}", usage.keys))
                .collect();
            let expected = [
                "1 page-{_}",
                "1 product:featured",
                "2 product:{_}",
                "1 search:{_}",
                "1 shop::prices::find:{_}",
                "27 user:{_}",
                "26 user:{_}:posts",
                "1 v2:order:{_}",
            ];
            assert_eq!(list, expected);
        }
    }
}
