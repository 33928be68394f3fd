//! Key templates: segments joined by `:`, with at most one `{placeholder}` in each.

use std::fmt;

/// Whether a byte stands for itself in a key. Every other byte is punctuation or is escaped.
#[inline]
pub const fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.' | b'@' | b'+' | b'/')
}

/// A parsed key template, such as `product:{id}:price`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    /// The placeholders, in order.
    pub slots: Vec<Slot>,
    /// The literal text after the last placeholder.
    pub tail: String,
}

/// One placeholder and the literal text that leads up to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The text since the previous placeholder, separators included.
    pub before: String,
    /// What is between the braces: a name, or names joined by `.`.
    pub name: String,
}

/// Why a text is not a key template.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TemplateError {
    /// There is no text.
    Empty,
    /// The first or last segment is empty.
    DanglingSeparator,
    /// A `{` has no `}`, or the reverse.
    UnmatchedBrace,
    /// The braces hold something other than a name or a path of fields.
    Placeholder(String),
    /// Two placeholders share a segment.
    NoSeparator(String, String),
    /// Literal text holds a character that keys reserve.
    Reserved(char),
}

impl Template {
    /// Parses a template.
    ///
    /// ```
    /// let template = cachekit_syntax::Template::parse("product:{id}:price")?;
    /// assert_eq!(template.slots[0].name, "id");
    /// assert_eq!(template.tail, ":price");
    /// # Ok::<(), cachekit_syntax::TemplateError>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self, TemplateError> {
        if text.is_empty() {
            return Err(TemplateError::Empty);
        }
        if text.starts_with(':') || text.ends_with(':') {
            return Err(TemplateError::DanglingSeparator);
        }
        let mut slots: Vec<Slot> = Vec::new();
        let mut rest = text;
        while let Some((before, opened)) = rest.split_once('{') {
            let before = literal(before)?;
            let (name, after) = opened
                .split_once('}')
                .ok_or(TemplateError::UnmatchedBrace)?;
            if !name.split('.').all(is_name) {
                return Err(TemplateError::Placeholder(name.to_owned()));
            }
            let name = name.to_owned();
            if let Some(previous) = slots.last()
                && !before.contains(':')
            {
                return Err(TemplateError::NoSeparator(previous.name.clone(), name));
            }
            slots.push(Slot { before, name });
            rest = after;
        }
        let tail = literal(rest)?;
        Ok(Self { slots, tail })
    }
}

fn literal(text: &str) -> Result<String, TemplateError> {
    let allowed = |c: char| c == ':' || u8::try_from(c).is_ok_and(is_plain);
    match text.chars().find(|&c| !allowed(c)) {
        None => Ok(text.to_owned()),
        Some('}') => Err(TemplateError::UnmatchedBrace),
        Some(reserved) => Err(TemplateError::Reserved(reserved)),
    }
}

fn is_name(text: &str) -> bool {
    let name = text.strip_prefix("r#").unwrap_or(text);
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_')
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Slot { before, name } in &self.slots {
            write!(f, "{before}{{{name}}}")?;
        }
        f.write_str(&self.tail)
    }
}

impl fmt::Display for TemplateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("a key cannot be empty: write one like \"product:{id}\""),
            Self::DanglingSeparator => f.write_str(
                "a key cannot start or end with `:`: remove it, or add the missing segment",
            ),
            Self::UnmatchedBrace => f.write_str("unmatched brace: a placeholder is written `{id}`"),
            Self::Placeholder(name) => write!(
                f,
                "`{{{}}}` is not a placeholder: write a name or its field, such as `{{id}}` or `{{req.id}}`",
                name.escape_debug()
            ),
            Self::NoSeparator(first, second) => write!(
                f,
                "`{{{first}}}` and `{{{second}}}` share a segment, so different values could make the same key: put `:` between them"
            ),
            Self::Reserved('*') => f.write_str(
                "keys have no wildcards: to evict many entries at once, give them a tag",
            ),
            Self::Reserved('#' | '$') => {
                f.write_str("keys cannot contain `#` or `$`: a placeholder is written `{id}`")
            }
            Self::Reserved(c) => write!(
                f,
                "keys cannot contain {c:?}: use ASCII letters, digits and `-_.@+/`, with `:` between segments"
            ),
        }
    }
}

impl std::error::Error for TemplateError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mistake_is_named() {
        use TemplateError::*;
        for (text, error) in [
            ("", Empty),
            ("product:", DanglingSeparator),
            (":{id}", DanglingSeparator),
            ("product:{id", UnmatchedBrace),
            ("product:id}", UnmatchedBrace),
            ("{}", Placeholder(String::new())),
            ("{id:?}", Placeholder("id:?".into())),
            ("{req.}", Placeholder("req.".into())),
            ("{{id}}", Placeholder("{id".into())),
            ("{a}{b}", NoSeparator("a".into(), "b".into())),
            ("{a}-{b}", NoSeparator("a".into(), "b".into())),
            ("product:*", Reserved('*')),
            ("#id", Reserved('#')),
            ("caf\u{e9}", Reserved('\u{e9}')),
        ] {
            assert_eq!(Template::parse(text), Err(error), "{text}");
        }
    }

    #[test]
    fn any_text_is_refused_printably_or_parses_back_to_itself() {
        const PIECES: [&str; 16] = [
            "{", "}", ":", ":", ".", "a", "id", "0", "{id}", "{a.0}", "r#", "-", " ", "\u{e9}",
            "\u{1b}", "%",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..50_000 {
            let text: String = (0..rng.usize(..8))
                .map(|_| PIECES[rng.usize(..PIECES.len())])
                .collect();
            match Template::parse(&text) {
                Ok(template) => {
                    accepted += 1;
                    assert_eq!(template.to_string(), text);
                    assert!(text.split(':').all(|s| s.matches('{').count() <= 1));
                }
                Err(error) => assert!(!error.to_string().contains(char::is_control)),
            }
        }
        assert!(accepted > 1_000, "only {accepted} texts were templates");
    }
}
