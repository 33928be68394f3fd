//! The key check: do the writers' templates meet the readers', and do the readers' stay apart?

use std::fmt;

/// One annotated function, as its attribute registers it. In a template, `{#id}` is a placeholder
/// that is known to be an integer.
#[doc(hidden)]
#[derive(Debug)]
pub struct Declaration {
    pub role: Role,
    pub function: &'static str,
    pub location: &'static str,
    pub keys: &'static [&'static str],
    pub tags: &'static [&'static str],
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Reader,
    BatchReader,
    Writer,
}

inventory::collect!(Declaration);

/// Compares the key templates of every annotated function in the program. Run it in a test.
///
/// It finds writers whose key or tag matches no reader's, which is usually a typo, and readers
/// whose keys can be the same.
///
/// ```standalone_crate
/// use cachekit::{KeyCheck, cached, evicts};
///
/// #[cached(key = "product:{id}")]
/// async fn find(id: i64) -> String { /* … */ String::new() }
///
/// #[evicts(key = "products:{id}")]
/// async fn rename(id: i64) { /* … */ }
///
/// let problems = KeyCheck::new().problems();
/// assert!(problems[0].to_string().contains("\"products:{id}\", which no reader caches"));
/// ```
///
/// It sees the templates in attributes, those inside a `key!` there included. It does not see
/// calls to [`Cache`](crate::Cache)'s methods, nor which cache a function uses.
#[derive(Clone, Debug, Default)]
#[must_use = "call `assert_ok` or `problems`"]
pub struct KeyCheck {
    modules: Vec<String>,
    ignored: Vec<String>,
}

/// What [`KeyCheck`] found.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum KeyProblem {
    /// A writer evicts a key that no reader caches.
    UnreadKey(TemplateUse),
    /// A writer evicts a tag that no reader carries.
    UnreadTag(TemplateUse),
    /// Two readers can make the same key, and would then return each other's values.
    Collision(TemplateUse, TemplateUse),
}

/// A template in a function's attribute.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct TemplateUse {
    /// The function's module and name.
    pub function: &'static str,
    /// The attribute's file and line.
    pub location: &'static str,
    /// The template.
    pub template: String,
}

impl KeyCheck {
    /// A check of the whole program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Looks only at this module and those inside it, for a program with several caches. Repeat
    /// it to add modules.
    pub fn within(mut self, module: &str) -> Self {
        self.modules.push(format!("{module}::"));
        self
    }

    /// Reports nothing about this template: one that another service reads, for example.
    pub fn ignore(mut self, template: &str) -> Self {
        self.ignored.push(template.to_owned());
        self
    }

    /// Everything that is wrong, in a stable order.
    #[must_use]
    pub fn problems(&self) -> Vec<KeyProblem> {
        let (writers, readers): (Vec<_>, Vec<_>) = inventory::iter::<Declaration>()
            .filter(|declared| self.covers(declared.function))
            .partition(|declared| declared.role == Role::Writer);
        let read_keys = patterns(&readers, |reader| reader.keys);
        let read_tags = patterns(&readers, |reader| reader.tags);

        let unread = |written: Vec<Pattern>, read: &[Pattern]| -> Vec<TemplateUse> {
            let unread = written.iter().filter(|w| !read.iter().any(|r| r.meets(w)));
            unread
                .filter_map(|pattern| self.reportable(pattern))
                .collect()
        };
        let keys = unread(patterns(&writers, |writer| writer.keys), &read_keys);
        let tags = unread(patterns(&writers, |writer| writer.tags), &read_tags);
        let mut problems: Vec<_> = keys.into_iter().map(KeyProblem::UnreadKey).collect();
        problems.extend(tags.into_iter().map(KeyProblem::UnreadTag));

        for (place, one) in read_keys.iter().enumerate() {
            for other in read_keys[..place]
                .iter()
                .filter(|other| one.collides_with(other))
            {
                if let (Some(a), Some(b)) = (self.reportable(one), self.reportable(other)) {
                    problems.push(KeyProblem::Collision(a.clone().min(b.clone()), a.max(b)));
                }
            }
        }
        problems.sort();
        problems
    }

    /// Passes if there are no [`problems`](Self::problems).
    ///
    /// # Panics
    ///
    /// If there are, with one line for each.
    #[track_caller]
    pub fn assert_ok(&self) {
        let lines: Vec<_> = self.problems().iter().map(KeyProblem::to_string).collect();
        assert!(
            lines.is_empty(),
            "the key check failed:\n{}",
            lines.join("\n")
        );
    }

    fn covers(&self, function: &str) -> bool {
        self.modules.is_empty()
            || self
                .modules
                .iter()
                .any(|module| function.starts_with(module))
    }

    fn reportable(&self, pattern: &Pattern) -> Option<TemplateUse> {
        let template = pattern.text.replace("{#", "{");
        (!self.ignored.contains(&template)).then_some(TemplateUse {
            function: pattern.owner.function,
            location: pattern.owner.location,
            template,
        })
    }
}

impl fmt::Display for KeyProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = |used: &TemplateUse| format!("`{}` ({})", used.function, used.location);
        match self {
            Self::UnreadKey(key) => {
                write!(
                    f,
                    "{} evicts the key {:?}, which no reader caches",
                    who(key),
                    key.template
                )
            }
            Self::UnreadTag(tag) => {
                write!(
                    f,
                    "{} evicts the tag {:?}, which no reader carries",
                    who(tag),
                    tag.template
                )
            }
            Self::Collision(one, other) => write!(
                f,
                "{} caches {:?} and {} caches {:?}, which can be the same key",
                who(one),
                one.template,
                who(other),
                other.template
            ),
        }
    }
}

/// The keys that one template can make.
struct Pattern {
    owner: &'static Declaration,
    text: &'static str,
    segments: Vec<Segment>,
}

#[derive(Clone, Copy, PartialEq)]
enum Segment {
    Literal(&'static str),
    Variable {
        prefix: &'static str,
        is_integer: bool,
        suffix: &'static str,
    },
}

fn patterns(
    owners: &[&'static Declaration],
    templates: impl Fn(&Declaration) -> &'static [&'static str],
) -> Vec<Pattern> {
    let of_owner = |&owner| {
        templates(owner).iter().map(move |text| Pattern {
            owner,
            text,
            segments: text.split(':').map(Segment::new).collect(),
        })
    };
    owners.iter().flat_map(of_owner).collect()
}

impl Pattern {
    fn meets(&self, other: &Self) -> bool {
        let mut pairs = self.segments.iter().zip(&other.segments);
        self.segments.len() == other.segments.len() && pairs.all(|(a, b)| a.meets(*b))
    }

    /// A batch and a single-key reader with one template share their entries on purpose.
    fn collides_with(&self, other: &Self) -> bool {
        let mut pairs = self.segments.iter().zip(&other.segments);
        let is_shared =
            self.owner.role != other.owner.role && pairs.all(|(a, b)| a.is_written_like(*b));
        !std::ptr::eq(self.owner, other.owner) && !is_shared && self.meets(other)
    }
}

impl Segment {
    fn new(text: &'static str) -> Self {
        let variable = || {
            let (prefix, rest) = text.split_once('{')?;
            let (name, suffix) = rest.split_once('}')?;
            let is_integer = name.starts_with('#');
            Some(Self::Variable {
                prefix,
                is_integer,
                suffix,
            })
        };
        variable().unwrap_or(Self::Literal(text))
    }

    /// The literal text before and after the placeholder.
    fn ends(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Literal(text) => (text, None),
            Self::Variable { prefix, suffix, .. } => (prefix, Some(suffix)),
        }
    }

    fn is_written_like(self, other: Self) -> bool {
        self.ends() == other.ends()
    }

    fn meets(self, other: Self) -> bool {
        match (self, other) {
            (Self::Literal(one), Self::Literal(other)) => one == other,
            (Self::Literal(_), Self::Variable { .. }) => other.meets(self),
            (Self::Variable { prefix, suffix, .. }, Self::Literal(text)) => text
                .strip_prefix(prefix)
                .and_then(|rest| rest.strip_suffix(suffix))
                .is_some_and(|value| !value.is_empty() && self.may_hold(value)),
            (
                Self::Variable { prefix, suffix, .. },
                Self::Variable {
                    prefix: other_prefix,
                    suffix: other_suffix,
                    ..
                },
            ) => {
                // What one has beyond the other's text must come from the other's placeholder.
                let fits = |segment: Self, beyond: Option<&str>| {
                    beyond.is_some_and(|text| segment.may_hold(text))
                };
                (fits(self, other_prefix.strip_prefix(prefix))
                    || fits(other, prefix.strip_prefix(other_prefix)))
                    && (fits(self, other_suffix.strip_suffix(suffix))
                        || fits(other, suffix.strip_suffix(other_suffix)))
            }
        }
    }

    fn may_hold(self, text: &str) -> bool {
        !matches!(
            self,
            Self::Variable {
                is_integer: true,
                ..
            }
        ) || text
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'-')
    }
}
